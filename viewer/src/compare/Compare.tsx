import { withOptions } from "../address";
import { ask, runData, useLoaded } from "../data";
import { clip, counted, inert } from "../format";
import { go, link, setOptions, stepLink, useKeys, useTitle } from "../navigation";
import { Waiting } from "../parts/Basics";
import { List } from "../parts/List";
import { StepLine } from "../parts/StepLine";
import type { Comparison, Outline, PairRow } from "../types";
import { Changes } from "./Changes";
import { StepPair } from "./StepPair";

const LEVELS: Record<string, string> = { decision: "decisions", exact: "steps", outcome: "outcome" };
const MARKS = {
  first: ["1st", "First change"],
  change: ["≠", "changed"],
  wording: ["≈", "worded differently"],
  other: ["~", "differs, which this level does not count"],
  same: ["=", "same"],
} as const;

/** The address of two runs side by side. `chosen` is "a3" or "b3": a step of one of them. */
export const comparisonLink = (a: string, b: string, level: string, chosen?: string) =>
  withOptions(link("compare", a, b, chosen), { level: level === "decision" ? "" : level });

function Pairing({ a, b, steps: [x, y] }: { a: string; b: string; steps: (number | null)[] }) {
  const one = (run: string, n?: number | null) => (n ? runData(run).detail(n) : undefined);
  const loading = useLoaded(() => Promise.all([one(a, x), one(b, y)]), `${x} ${y}`, 30);
  if (!loading.value) return <Waiting on={loading} />;
  const [was, now] = loading.value;
  return (
    <div aria-busy={loading.stale}>
      <StepPair key={`${was?.n} ${now?.n}`} a={was} b={now} />
    </div>
  );
}

function Cell({ outline, n, elsewhere }: { outline: Outline; n: number | null; elsewhere: number | null }) {
  const row = outline.steps[(n ?? 0) - 1];
  if (row) return <StepLine row={row} isFork={Boolean(outline.parent)} />;
  return <div class="line absent">{elsewhere ? `see step ${elsewhere}` : "no such step"}</div>;
}

interface Props {
  a: string;
  b: string;
  level: string;
  /** Without it, the first change is shown. */
  chosen?: string;
}

export function Compare({ a, b, level, chosen }: Props) {
  const load = () =>
    Promise.all([ask<Comparison>("comparison", { a, b, level }), runData(a).outline(), runData(b).outline()]);
  const loading = useLoaded(load, level);
  const [comparison, left, right] = loading.value ?? [];
  const { rows = [], changes = [] } = comparison ?? {};
  const firstOf = (...tests: ((row: PairRow, at: number) => boolean)[]) =>
    tests.map((test) => rows.findIndex(test)).find((at) => at >= 0) ?? -1;
  const differs = (row: PairRow) => row.mark !== "same" && row.mark !== "wording";
  const selected = firstOf(
    (row) => chosen === `a${row.a}` || chosen === `b${row.b}`,
    (row) => row.mark === "first",
    differs,
    (row) => row.mark === "wording",
    () => true,
  );
  const linkTo = (row: PairRow) => comparisonLink(a, b, level, row.a ? `a${row.a}` : `b${row.b}`);
  const select = (at: number) => rows[at] && go(linkTo(rows[at]));
  const next = () => select(firstOf((row, at) => at > selected && differs(row), differs));
  useKeys({ e: next });
  useTitle("Two runs");
  if (!comparison || !left || !right) return <Waiting on={loading} heading="This pair of runs" />;
  const what = LEVELS[comparison.level];
  const verdict = { true: `Same ${what}`, false: `Different ${what}`, null: "The tapes cannot tell" }[
    `${comparison.same}`
  ];
  const pair = rows[selected];
  const isFirst = pair?.mark === "first";
  const firstTitle = comparison.level === "decision" ? "First changed decision" : "First change";
  const row = (at: number) => {
    const { a, b, mark, elsewhere } = rows[at] as PairRow;
    const [sign, meaning] = mark === "first" ? [MARKS.first[0], firstTitle] : MARKS[mark];
    return (
      <div class={`pair ${mark}`}>
        <Cell outline={left} n={a} elsewhere={elsewhere} />
        <span class="sign" role="img" aria-label={meaning} title={meaning}>
          {sign}
        </span>
        <Cell outline={right} n={b} elsewhere={elsewhere} />
      </div>
    );
  };
  const sides = [
    ["A", a, left, pair?.a ?? pair?.elsewhere ?? null],
    ["B", b, right, pair?.b ?? pair?.elsewhere ?? null],
  ] as const;
  const here = changes.filter(
    (change, at) => !(change.a || change.b) || pair?.changes.includes(at) || (isFirst && at === 0),
  );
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
      <Changes of={comparison} linkTo={linkTo} />
      <div class="split two">
        <div class="steps">
          <div class="toolbar">
            <label>
              Compare{" "}
              <select value={level} onChange={(event) => setOptions({ level: event.currentTarget.value })}>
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
          <p class="keys">≠ a change · ≈ wording · ~ not counted at this level</p>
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
          {here.map((change, at) => (
            <p key={at} class="notice bad">
              {change === changes[0] && <b>{firstTitle}: </b>}B {inert(change.message)}
            </p>
          ))}
          {isFirst && comparison.cause.length > 0 && <p class="notice">{inert(comparison.cause.join("\n"))}</p>}
          {pair && <Pairing a={a} b={b} steps={sides.map(([, , , n]) => n)} />}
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
