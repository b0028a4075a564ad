import { clip, duration, hue, number, percent } from "../format";
import { go, stepLink } from "../navigation";
import { Pane } from "../parts/Basics";
import type { Outline } from "../types";

export function TokenChart({ run, outline }: { run: string; outline: Outline }) {
  const calls = outline.steps.flatMap(({ n, tokens }) => (tokens ? { n, input: tokens[0], output: tokens[1] } : []));
  if (!calls.length) return null;
  const most = calls.reduce((most, call) => Math.max(most, call.input + call.output), 1);
  const total = (side: "input" | "output") => number(calls.reduce((sum, call) => sum + call[side], 0));
  const legend = (
    <span>
      <span class="key hue-input">{total("input")} in</span>
      <span class="key hue-model">{total("output")} out</span>
    </span>
  );
  return (
    <Pane title="Tokens of each model call" aside={legend}>
      <div
        class={calls.length > 60 ? "columns" : "columns spaced"}
        role="img"
        aria-label={`The largest call had ${most} tokens`}
      >
        {calls.map(({ n, input, output }) => (
          // biome-ignore lint/a11y: a short cut for the mouse; the list of steps does the same by keyboard
          <div
            key={n}
            title={`Step ${n}: ${number(input)} in, ${number(output)} out`}
            onClick={() => go(stepLink(run, n), true)}
          >
            <span class="hue-model" style={{ height: percent(output / most) }} />
            <span class="hue-input" style={{ height: percent(input / most) }} />
          </div>
        ))}
      </div>
    </Pane>
  );
}

export function TimeChart({ outline }: { outline: Outline }) {
  const spent = new Map<string, number>();
  const wrapsOthers = new Set(outline.steps.map((row) => row.inside));
  for (const { n, kind, seconds } of outline.steps) {
    if (seconds && !wrapsOthers.has(n)) spent.set(kind, (spent.get(kind) ?? 0) + seconds);
  }
  const kinds = [...spent].sort((a, b) => b[1] - a[1]);
  const total = kinds.reduce((sum, [, seconds]) => sum + seconds, 0);
  if (!total) return null;
  return (
    <Pane title="Time in steps, added over all lanes">
      <div class="meter tall">
        {kinds.map(([kind, seconds]) => (
          <span key={kind} class={hue(kind)} style={{ width: percent(seconds / total) }} />
        ))}
      </div>
      <p>
        {kinds.map(([kind, seconds]) => (
          <span key={kind} class={`key ${hue(kind)}`}>
            {clip(kind, 12)} {duration(seconds)}
          </span>
        ))}
      </p>
    </Pane>
  );
}
