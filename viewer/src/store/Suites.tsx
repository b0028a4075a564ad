import { ask, useLoaded } from "../data";
import { clip, counted, moment, money, percent, rate } from "../format";
import { go, link, stepLink, useTitle } from "../navigation";
import { Command, FirstOf, Waiting } from "../parts/Basics";
import { Text } from "../parts/Value";
import type { Suite, SuiteTape, Verdicts } from "../types";
import { Candidates } from "./Candidates";

const STYLES: Record<string, string> = { same: "good", changed: "bad", unknown: "warn", error: "bad" };
const FIRST_TAPES = 10;
const title = (suite: Suite) =>
  [...suite.changes, suite.check && `--check ${suite.check}`].filter(Boolean).join(" ") || "strict replay";

interface Props {
  verdict: string;
  message: string;
  tapes: SuiteTape[];
  example?: { message: string; open: string };
}

function Group({ verdict, message, tapes, example }: Props) {
  return (
    <section class="pane">
      <h2>
        <span class={`tag ${STYLES[verdict] ?? ""}`}>{clip(verdict, 12)}</span> {counted(tapes.length, "tape")}:{" "}
        {clip(message, 400)}
      </h2>
      {example && example.message !== message && <Text text={example.message} brief={1000} />}
      <FirstOf items={tapes} first={FIRST_TAPES} kind="tapes">
        {({ tape, keys: [recorded, fresh], step, passed, trials }) => (
          <li key={tape}>
            <a href={stepLink(recorded, step)}>{clip(tape, 200)}</a>
            {trials > 1 && (
              <span class="dim">
                {passed} of {trials} passed
              </span>
            )}
            {fresh && <a href={link("compare", recorded, fresh)}>Compare with the new run</a>}
          </li>
        )}
      </FirstOf>
      {example && <Command title="An example, in a terminal" text={example.open} />}
    </section>
  );
}

function Results({ of: { counts, tapes, groups, baseline, cost } }: { of: Verdicts }) {
  const verdicts = Object.entries(counts).filter(([, count]) => count);
  const byName = new Map(tapes.map((tape) => [tape.tape, tape]));
  const grouped = new Set(groups.flatMap((group) => group.tapes));
  const rest = new Map<string, SuiteTape[]>();
  for (const tape of tapes
    .filter((tape) => !grouped.has(tape.tape))
    .sort((a, b) => a.verdict.localeCompare(b.verdict))) {
    const message = tape.message ?? "nothing moved";
    if (!rest.get(message)?.push(tape)) rest.set(message, [tape]);
  }
  return (
    <>
      <div class="meter tall">
        {verdicts.map(([verdict, count]) => (
          <span key={verdict} class={`hue-${STYLES[verdict]}`} style={{ width: percent(count / tapes.length) }} />
        ))}
      </div>
      <p>
        {verdicts.map(([verdict, count]) => (
          <span key={verdict} class={`key hue-${STYLES[verdict]}`}>
            {count} {clip(verdict, 12)}
          </span>
        ))}
      </p>
      {baseline && (
        <p class={`notice ${baseline.regression ? "bad" : "good"}`}>
          {rate(baseline.before)} of runs pass without the change and {rate(baseline.after)} with it:{" "}
          {baseline.regression ? "a regression" : "no regression is shown"} (p = {baseline.p.toPrecision(2)}).
        </p>
      )}
      {typeof (cost?.usd?.before ?? cost?.usd?.after) === "number" && (
        <p>
          Cost of a run: {money(cost?.usd?.before)} → {money(cost?.usd?.after)}
        </p>
      )}
      {groups.map((group) => (
        <Group key={group.message} {...group} tapes={group.tapes.flatMap((name) => byName.get(name) ?? [])} />
      ))}
      {[...rest].map(([message, members]) => (
        <Group key={message} verdict={members[0]?.verdict ?? ""} message={message} tapes={members} />
      ))}
    </>
  );
}

function WholeSuite({ suite }: { suite: Suite }) {
  const { candidates = [], judge, notes } = suite;
  const judged = judge ? [`A model judged whether the reply ${judge.criteria.join(" and ")}. It may be wrong.`] : [];
  return (
    <>
      {[...judged, ...notes].map((note) => (
        <p key={note} class="notice warn">
          {clip(note, 1000)}
        </p>
      ))}
      {candidates.length < 2 ? <Results of={suite} /> : <Candidates suite={suite} />}
      {candidates.length > 1 &&
        candidates.map((each) => (
          <section key={each.model}>
            <h2>With {clip(each.model, 100)}</h2>
            <Results of={each} />
          </section>
        ))}
    </>
  );
}

export function Suites({ chosen }: { chosen: string }) {
  const loading = useLoaded(() => ask<Suite[]>("suites"), "");
  useTitle("Suites");
  const suites = loading.value;
  if (!suites) return <Waiting on={loading} heading="The suites" />;
  const suite = suites.find((each) => each.id === chosen) ?? suites[0];
  return (
    <div class="page">
      <div class="heading">
        <h1>Suite results</h1>
        {suite && (
          <select
            aria-label="Suite"
            value={suite.id}
            onChange={(event) => go(link("suites", event.currentTarget.value))}
          >
            {suites.map((each) => (
              <option key={each.id} value={each.id}>
                {clip(`${moment(each.finished)} · ${counted(each.tapes.length, "tape")} · ${title(each)}`, 120)}
              </option>
            ))}
          </select>
        )}
      </div>
      {suite ? (
        <WholeSuite key={suite.id} suite={suite} />
      ) : (
        <p class="notice">No suite has run yet. Run one with: dejarun test</p>
      )}
    </div>
  );
}
