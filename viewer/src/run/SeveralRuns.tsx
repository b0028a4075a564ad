import type { ExportedRun } from "../data";
import { clip, counted, moment } from "../format";
import { stepLink, useTitle } from "../navigation";
import { Labels, Pane } from "../parts/Basics";
import { Text } from "../parts/Value";
import { Done, Turns } from "./Effects";

/** An export of several runs, such as the requests of one conversation, in the order they started. */
export function SeveralRuns({ runs }: { runs: ExportedRun[] }) {
  useTitle(counted(runs.length, "run"));
  return (
    <div class="page several">
      <h1>{counted(runs.length, "run")}</h1>
      {runs.map(({ outline, summary }, at) => {
        const run = `${at + 1}`;
        return (
          <article key={run}>
            <h2>
              <a href={stepLink(run, "summary")}>Run {run}</a> <span class="dim">{moment(outline.started)}</span>{" "}
              <Labels labels={outline.labels} />
            </h2>
            <Pane title={`What was asked in run ${run}`}>
              <Turns run={run} summary={summary} />
            </Pane>
            <Pane title={`What run ${run} did to the world`}>
              <Done run={run} summary={summary} />
            </Pane>
            <Pane title={`How run ${run} ended`}>
              {summary.tampered && <p class="notice bad">The tape was changed after it was signed.</p>}
              {outline.failed && <p class="notice bad">It failed: {clip(outline.ending, 600)}</p>}
              {summary.answer ? (
                <Text text={summary.answer.text} prose brief={700} />
              ) : (
                <p>No model answered in words.</p>
              )}
            </Pane>
          </article>
        );
      })}
    </div>
  );
}
