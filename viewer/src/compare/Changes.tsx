// What `dejarun diff` lists, and apart from that, the replies that differ only in their words.
import { clip, counted } from "../format";
import { FirstOf, Folded } from "../parts/Basics";
import type { Change, Comparison, PairRow } from "../types";

const FIRST = 50;

const places = ({ a, b }: { a: number | null; b: number | null }) => `A ${a ?? "–"} · B ${b ?? "–"}`;

export function Changes({ of: { changes, rows }, linkTo }: { of: Comparison; linkTo(row: PairRow): string }) {
  const worded = rows.filter((row) => row.mark === "wording" && row.a);
  const first = rows.find((row) => row.mark === "first");
  // As in the terminal, what changed the world follows the first change, however late it happened.
  const rank = ([at, change]: [number, Change]) => (at === 0 ? 0 : change.writes ? 1 : 2);
  const ranked = [...changes.entries()].sort((one, other) => rank(one) - rank(other));
  if (!changes.length && !worded.length) return null;
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
    <section class="changes" aria-label="Changes" tabIndex={0}>
      <div hidden={!changes.length}>
        {" "}
        <FirstOf items={ranked} first={FIRST} kind="real">
          {([at, change]) => {
            const row = (at === 0 && first) || rows.find((row) => row.changes.includes(at));
            return (
              <li key={at}>
                {row ? (
                  <a href={linkTo(row)}>{places(row === first ? row : change)}</a>
                ) : (
                  <span class="dim">The run</span>
                )}
                <span>
                  {change.writes && <span class="tag warn">writes</span>} B {clip(change.message, 240)}
                </span>
              </li>
            );
          }}
        </FirstOf>
      </div>
      {worded.length > 0 && (
        <Folded title={`Wording only, which is no change: ${counted(worded.length, "step")}`}>
          <FirstOf items={worded} first={FIRST} kind="worded">
            {(row) => (
              <li key={row.a}>
                <a href={linkTo(row)}>{places({ a: row.a, b: row.b ?? row.elsewhere })}</a>
              </li>
            )}
          </FirstOf>
        </Folded>
      )}
    </section>
  );
}
