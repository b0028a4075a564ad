import { exported, type RunData, useLoaded } from "../data";
import { clip, counted, moment, money } from "../format";
import { stepLink } from "../navigation";
import { Facts, Folded, Pane, Waiting } from "../parts/Basics";
import { Text } from "../parts/Value";
import type { Outline, Summary } from "../types";
import { TimeChart, TokenChart } from "./Charts";
import { AskedAndDone } from "./Effects";

function cost({ steps }: Outline): string {
  const calls = steps.filter((row) => row.kind === "model" && !row.problem);
  const known = calls.flatMap(({ usd }) => usd ?? []);
  const rest = calls.length - known.length;
  const others = rest ? `, and ${counted(rest, "call")} whose cost is not known` : "";
  return known.length ? money(known.reduce((sum, usd) => sum + usd)) + others : "";
}

function Record({ outline, summary }: { outline: Outline; summary: Summary }) {
  return (
    <Pane title="The record">
      {summary.tampered && (
        <p class="notice bad">The tape was changed after it was signed. Its signature does not hold.</p>
      )}
      <Facts
        facts={[
          [outline.imported ? "Dated" : "Started", moment(outline.started)],
          ["Recorded by", summary.recorded_by],
          ["Command", outline.command],
          ["Cost", cost(outline)],
          ["Commit", summary.commit],
          ["Digest", <code key="digest">{summary.digest}</code>],
          ["Signer", summary.signer ? <code>{summary.signer}</code> : !summary.tampered && "The tape is not signed."],
          ["Signed", moment(summary.signed ?? "")],
        ]}
      />
      <p class="dim">
        {exported ? "This page is not the proof; the tape with this digest is. " : ""}
        <code>dejarun verify TAPE --key PUBLIC.pem</code> checks a tape against a key that you trust.
      </p>
    </Pane>
  );
}

export function RunSummary({
  run,
  data,
  outline,
  isTimed,
}: {
  run: string;
  data: RunData;
  outline: Outline;
  isTimed: boolean;
}) {
  const loading = useLoaded(data.summary, run);
  const summary = loading.value;
  if (!summary) return <Waiting on={loading} />;
  const { answer, gaps, models } = summary;
  const at = (n?: number | null) => n && <a href={stepLink(run, n)}>Step {n}</a>;
  const withheld = exported?.withheld
    ? ["The program's instructions and inner workings were withheld from this file."]
    : [];
  const calls = outline.steps.filter((row) => row.kind === "model").length;
  const well = outline.imported ? "The file that it was imported from reports no crash." : "It ended normally.";
  return (
    <article class="step">
      <h2>Summary</h2>
      <div class="content">
        <AskedAndDone run={run} summary={summary} />
        <Pane title="How it ended" aside={at(outline.failed ? outline.opens : answer?.n)}>
          <p class={`notice ${outline.failed ? "bad" : outline.imported ? "" : "good"}`}>
            {outline.failed ? clip(outline.divergence ?? `It failed: ${outline.ending}`, 2000) : well}
          </p>
          {answer && (
            <>
              <p class="dim">The model's last words:</p>
              <Text text={answer.text} prose brief={700} />
            </>
          )}
          {summary.output && (
            <Folded title="What the program printed">
              <Text text={summary.output} />
            </Folded>
          )}
        </Pane>
        <Pane title="What was not captured">
          {gaps.length + withheld.length ? (
            <ul>
              {[...withheld, ...gaps.slice(0, 100)].map((gap) => (
                <li key={gap}>{clip(gap, 1000)}</li>
              ))}
              {gaps.length > 100 && <li>And {gaps.length - 100} more.</li>}
            </ul>
          ) : (
            <p>The recorder noticed nothing that it could not capture. Keys are redacted.</p>
          )}
        </Pane>
      </div>
      <div class="beside">
        <Pane title="Which model">
          <p>
            {calls
              ? `${clip(models.join(", ") || "An unnamed model", 600)}, in ${counted(calls, "call")}.`
              : "None was called."}
          </p>
        </Pane>
        <TokenChart run={run} outline={outline} />
        {isTimed && <TimeChart outline={outline} />}
        <Record outline={outline} summary={summary} />
      </div>
    </article>
  );
}
