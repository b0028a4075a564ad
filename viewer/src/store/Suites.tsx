import { comparisonLink } from "../compare/Compare";
import { ask, useLoaded } from "../data";
import { clip, counted, moment, percent } from "../format";
import { go, link, stepLink, useTitle } from "../navigation";
import { Command, FirstOf, Waiting } from "../parts/Basics";
import { Text } from "../parts/Value";
import type { Suite, SuiteTape, Verdicts } from "../types";
import { Candidates } from "./Candidates";

const STYLES: Record<string, string> = { same: "good", changed: "bad", unknown: "warn", error: "bad" };
const FIRST_TAPES = 10;
const title = (suite: Suite) =>
  [...suite.changes, suite.check && `--check ${suite.check}`, suite.level !== "decision" && `--level ${suite.level}`]
    .filter(Boolean)
    .join(" ") || "strict replay";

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
        {({ tape, key, new_key, comparison, step, passed, trials }) => (
          <li key={tape}>
            <a href={stepLink(key, step)}>{clip(tape, 200)}</a>
            {trials > 1 && (
              <span class="dim">
                {passed} of {trials} passed
              </span>
            )}
            {new_key && <a href={stepLink(new_key)}>The new run</a>}
            {comparison && (
              <a href={comparisonLink(comparison.a, comparison.b, comparison.level)}>Compare with the new run</a>
            )}
          </li>
        )}
      </FirstOf>
      {example && <Command title="An example, in a terminal" text={example.open} />}
    </section>
  );
}

function Results({ of: { counts, tapes, groups } }: { of: Verdicts }) {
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
      {groups.map((group) => (
        <Group key={group.message} {...group} tapes={group.tapes.flatMap((name) => byName.get(name) ?? [])} />
      ))}
      {[...rest].map(([message, members]) => (
        <Group key={message} verdict={members[0]?.verdict ?? ""} message={message} tapes={members} />
      ))}
    </>
  );
}

/** It is green only if `dejarun test` exited with 0. */
function Banner({ suite: { outcome, headline, conclusions, exit_code, not_run } }: { suite: Suite }) {
  return (
    <section class={`notice banner ${exit_code === 0 && !not_run ? "good" : "bad"}`} aria-label="Verdict">
      <p>
        <b>{not_run ? "The suite is unfinished" : `The suite ${outcome}`}.</b> {clip(headline, 400)}
      </p>
      {conclusions.map((line) => (
        <p key={line}>{clip(line, 1000)}</p>
      ))}
    </section>
  );
}

function WholeSuite({ suite }: { suite: Suite }) {
  const { candidates, table, notes } = suite;
  return (
    <>
      <Banner suite={suite} />
      {notes.map((note) => (
        <p key={note} class="notice warn">
          {clip(note, 1000)}
        </p>
      ))}
      {table ? <Candidates table={table} /> : <Results of={suite} />}
      {table &&
        candidates.map((each) => (
          <section key={each.model} class="candidate">
            <h2>With {clip(each.model, 100)}</h2>
            <Results of={each} />
          </section>
        ))}
    </>
  );
}

export function Suites({ chosen }: { chosen: string }) {
  const loading = useLoaded(() => ask<Suite[]>("suites"), chosen);
  useTitle("Suites");
  const suites = loading.value;
  if (!suites || loading.stale) return <Waiting on={loading} heading="The suites" />;
  const suite = chosen ? suites.find((each) => each.id === chosen) : suites[0];
  return (
    <div class="page">
      <div class="heading">
        <h1>Suite results</h1>
        {suites.length > 0 && (
          <select
            aria-label="Suite"
            value={suite?.id ?? ""}
            onChange={(event) => go(link("suites", event.currentTarget.value))}
          >
            {!suite && <option value="">Choose a suite</option>}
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
      ) : chosen ? (
        <p class="notice bad" role="alert">
          The store has no results of the suite {clip(chosen, 80)}. They were removed, or are on another machine.
        </p>
      ) : (
        <p class="notice">No suite has run yet. Run one with: dejarun test</p>
      )}
    </div>
  );
}
