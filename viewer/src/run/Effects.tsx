// The two panes that an auditor reads first.
import { clip } from "../format";
import { stepLink } from "../navigation";
import { FirstOf, Folded, Pane } from "../parts/Basics";
import { Text } from "../parts/Value";
import type { Effect, Summary } from "../types";

const [FIRST_EFFECTS, FIRST_WRITES, FIRST_TURNS] = [12, 4, 12];
const STYLES = { done: "good", failed: "bad", unknown: "warn", undone: "", replayed: "" };

function EffectList({ run, effects, first }: { run: string; effects: Effect[]; first: number }) {
  return (
    <FirstOf items={effects} first={first} kind="effects">
      {({ n, text, state, why, result, through }) => (
        <li data-state={state}>
          {n ? <a href={stepLink(run, n)}>Step {n}</a> : <span />}
          <span class={`tag ${STYLES[state]}`}>{state}</span>
          <div>
            <span class="mono">{clip(text, 200)}</span>
            {why && !through.some((write) => write.why === why) && <span class="dim"> {why}</span>}
            {result && <div class="dim mono">→ {clip(result, 160)}</div>}
            {through.length > 0 && <EffectList run={run} effects={through} first={FIRST_WRITES} />}
          </div>
        </li>
      )}
    </FirstOf>
  );
}

interface Props {
  run: string;
  summary: Summary;
}

export function Done({ run, summary: { effects, bookkeeping, bookkeeping_title, remark } }: Props) {
  return (
    <>
      {effects.length > 0 && <EffectList run={run} effects={effects} first={FIRST_EFFECTS} />}
      {remark && <p class={effects.length ? "dim" : undefined}>{remark}</p>}
      {bookkeeping.length > 0 && (
        <Folded title={bookkeeping_title}>
          <EffectList run={run} effects={bookkeeping} first={50} />
        </Folded>
      )}
    </>
  );
}

export function Turns({ run, summary: { asked } }: Props) {
  if (!asked.length) return <p>The tape shows no words of a person.</p>;
  return (
    <FirstOf items={asked} first={FIRST_TURNS} kind="turns">
      {({ n, text }) => (
        <li>
          <a href={stepLink(run, n)}>Step {n}</a>
          <div>
            <Text text={text} prose brief={240} />
          </div>
        </li>
      )}
    </FirstOf>
  );
}

export function AskedAndDone(props: Props) {
  return (
    <>
      <Pane title="What was asked">
        <Turns {...props} />
      </Pane>
      <Pane title="What was done to the world">
        <Done {...props} />
      </Pane>
    </>
  );
}
