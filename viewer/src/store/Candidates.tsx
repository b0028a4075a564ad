import { clip, counted, duration, money, rate } from "../format";
import type { PassRate, Suite } from "../types";

function Figures({ of: { pass_rate, interval, cost }, side }: { of: PassRate; side: "before" | "after" }) {
  const seconds = cost?.seconds?.[side];
  return (
    <>
      <td class="figure">
        {pass_rate === null ? "" : rate(pass_rate)}
        {interval && <div class="dim">{interval.map(rate).join(" to ")}</div>}
      </td>
      <td class="figure">{cost ? money(cost.usd?.[side]) : ""}</td>
      <td class="figure">{typeof seconds === "number" ? duration(seconds) : ""}</td>
    </>
  );
}

/** One row for each model that was tried, below the baseline or the recordings. */
export function Candidates({ suite: { candidates = [], unchanged } }: { suite: Suite }) {
  const recorded = { pass_rate: null, interval: null, cost: candidates.find((each) => each.cost)?.cost ?? null };
  return (
    <table aria-label="Candidates">
      <thead>
        <tr>
          <th>Model</th>
          <th class="figure">Pass rate</th>
          <th class="figure">Cost of a run</th>
          <th class="figure">Latency</th>
          <th>Changes</th>
        </tr>
      </thead>
      <tbody>
        <tr>
          <td>{unchanged ? "Baseline" : "Recorded"}</td>
          <Figures of={unchanged ?? recorded} side={unchanged ? "after" : "before"} />
          <td />
        </tr>
        {candidates.map((each) => (
          <tr key={each.model}>
            <td>
              {clip(each.model, 100)}
              {each.baseline && <div class="dim">{clip(each.baseline.verdict, 20)}</div>}
            </td>
            <Figures of={each} side="after" />
            <td>
              {each.groups.map(({ message, tapes }) => (
                <div key={message}>
                  {counted(tapes.length, "tape")}: {clip(message, 200)}
                </div>
              ))}
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
