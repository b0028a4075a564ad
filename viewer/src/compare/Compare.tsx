import { useState } from "preact/hooks";
import { ask, runData, useLoaded } from "../data";
import { clip, counted, inert } from "../format";
import { go, link, stepLink, useKeys, useTitle } from "../navigation";
import { Waiting } from "../parts/Basics";
import { List } from "../parts/List";
import { StepLine } from "../parts/StepLine";
import type { Change, Comparison, Outline } from "../types";
import { StepPair } from "./StepPair";

type Pair = Comparison["rows"][number];
const LEVELS = { decision: "decisions", exact: "steps", outcome: "outcome" };
type Level = keyof typeof LEVELS;

const concerns = (change: Change | undefined, pair: Pair) =>
  Boolean(change && (change.a ? change.a === pair.a : change.b && change.b === pair.b));

function Pairing({ a, b, pair }: { a: string; b: string; pair: Pair }) {
  const one = (run: string, n: number | null) => (n ? runData(run).detail(n) : undefined);
  const loading = useLoaded(() => Promise.all([one(a, pair.a), one(b, pair.b)]), `${pair.a} ${pair.b}`, 30);
  if (!loading.value) return <Waiting on={loading} />;
  return (
    <div aria-busy={loading.stale}>
      <StepPair a={loading.value[0]} b={loading.value[1]} />
    </div>
  );
}

function Cell({ outline, n }: { outline: Outline; n: number | null }) {
  const row = outline.steps[(n ?? 0) - 1];
  return row ? <StepLine row={row} isFork={Boolean(outline.parent)} /> : <div class="line absent">no such step</div>;
}

/** `chosen` is "a3" or "b3": a step of one of the runs. Without it, the first change is shown. */
export function Compare({ a, b, chosen }: { a: string; b: string; chosen?: string }) {
  const [level, setLevel] = useState<Level>("decision");
  const load = () =>
    Promise.all([ask<Comparison>("comparison", { a, b, level }), runData(a).outline(), runData(b).outline(), level]);
  const loading = useLoaded(load, level);
  const [comparison, left, right, shownLevel] = loading.value ?? [];
  const { rows = [], changes = [] } = comparison ?? {};
  const first = rows.findIndex((pair) => concerns(changes[0], pair));
  const named = rows.findIndex((pair) => chosen === `a${pair.a}` || chosen === `b${pair.b}`);
  const selected =
    [named, first, rows.findIndex((pair) => !pair.same), rows.length ? 0 : -1].find((at) => at >= 0) ?? -1;
  const select = (at: number) =>
    rows[at] && go(link("compare", a, b, rows[at].a ? `a${rows[at].a}` : `b${rows[at].b}`));
  const next = () =>
    select(
      [rows.findIndex((pair, at) => at > selected && !pair.same), rows.findIndex((pair) => !pair.same)].find(
        (at) => at >= 0,
      ) ?? -1,
    );
  useKeys({ e: next });
  useTitle("Two runs");
  if (!comparison || !left || !right || !shownLevel) return <Waiting on={loading} heading="This pair of runs" />;
  const what = LEVELS[shownLevel];
  const verdict = { true: `Same ${what}`, false: `Different ${what}`, null: "The tapes cannot tell" }[
    `${comparison.same}`
  ];
  const pair = rows[selected];
  const firstTitle = shownLevel === "decision" ? "First changed decision" : "First change";
  const row = (at: number) => {
    const pair = rows[at] as Pair;
    return (
      <div class={`pair ${at === first ? "first" : pair.same ? "" : "differs"}`}>
        <Cell outline={left} n={pair.a} />
        <span class="sign" role="img" aria-label={at === first ? firstTitle : pair.same ? "same" : "differs"}>
          {at === first ? "1st" : pair.same ? "=" : "≠"}
        </span>
        <Cell outline={right} n={pair.b} />
      </div>
    );
  };
  const sides = [
    ["A", a, left, pair?.a],
    ["B", b, right, pair?.b],
  ] as const;
  return (
    <div class="run">
      <div class="heading">
        <h1>{verdict}</h1>
        {changes.length > 0 && <span class="tag bad">{counted(changes.length, "change")}</span>}
        {sides.map(([side, run, outline]) => (
          <span key={side}>
            <b>{side}</b> <a href={stepLink(run)}>{clip(outline.id, 80)}</a>{" "}
            <span class="dim">{outline.failed && clip(outline.ending, 60)}</span>
          </span>
        ))}
      </div>
      <div class="split two">
        <div class="steps">
          <div class="toolbar">
            <label>
              Compare{" "}
              <select value={level} onChange={(event) => setLevel(event.currentTarget.value as Level)}>
                {Object.entries(LEVELS).map(([value, title]) => (
                  <option key={value} value={value}>
                    {title}
                  </option>
                ))}
              </select>
            </label>
            <button type="button" onClick={next}>
              Next difference
            </button>
          </div>
          <List label="Steps of A and B" length={rows.length} selected={selected} select={select} row={row} />
        </div>
        {/* biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls */}
        <section class="detail" aria-label="Details" tabIndex={0}>
          <h2 class="sides">
            {sides.map(([side, run, , n]) => (
              <span key={side}>
                {side}: {n ? <a href={stepLink(run, n)}>step {n}</a> : "no such step"}
              </span>
            ))}
          </h2>
          {changes
            .filter((change) => !(change.a || change.b) || (pair && concerns(change, pair)))
            .map((change) => (
              <p key={change.message} class="notice bad">
                {change === changes[0] && <b>{firstTitle}: </b>}B {clip(change.message, 1000)}
              </p>
            ))}
          {selected === first && comparison.cause.length > 0 && (
            <p class="notice">{inert(comparison.cause.join("\n"))}</p>
          )}
          {pair && <Pairing a={a} b={b} pair={pair} />}
          {comparison.notes.map((note) => (
            <p key={note} class="dim">
              {inert(note)}
            </p>
          ))}
        </section>
      </div>
    </div>
  );
}
