import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { clip, duration, hue, percent } from "../format";
import type { Bar, Layout } from "./layout";

const ROOM = 180; // pixels for all tracks

function ticks(span: number, wanted: number): number[] {
  const unit = 10 ** Math.floor(Math.log10(span / wanted));
  const stride = unit * ([1, 2, 5, 10].find((each) => each * unit >= span / wanted) ?? 10);
  return Array.from({ length: Math.ceil((span * 0.95) / stride) }, (_, at) => at * stride);
}

interface Props {
  layout: Layout;
  selected: number | undefined;
  select(n: number): void;
}

/** A picture of what the list of steps says in words. */
export function Timeline({ layout: { tracks, span, isTimed, bars }, selected, select }: Props) {
  const [zoom, setZoom] = useState(0);
  const scroller = useRef<HTMLDivElement>(null);
  const height = Math.max(2, Math.min(22, Math.floor(ROOM / tracks.length)));
  const box = (bar: Bar, track: number) => ({
    left: percent(bar.start / span),
    width: percent((bar.end - bar.start) / span),
    top: `${track * height + (height > 5 ? 2 : 0)}px`,
    height: `${height > 5 ? height - 4 : height}px`,
  });
  const drawn = useMemo(
    () => (
      <div>
        {tracks.flatMap((track, at) =>
          track.bars.map((bar) => {
            const { n, kind, title, problem } = bar.row;
            const room = height < 16 ? 0 : ((bar.end - bar.start) / span) * 2 ** zoom * (innerWidth - 160);
            const label = room > 100 ? clip(`${n} ${title}`, 80) : room > 12 + 6 * `${n}`.length ? n : undefined;
            return (
              <div
                key={n}
                data-n={n}
                data-label={label}
                title={clip(`${n} ${kind} ${title}`, 200)}
                class={`bar ${problem ? "hue-bad" : hue(kind)}`}
                style={box(bar, at)}
              />
            );
          }),
        )}
      </div>
    ),
    [tracks, zoom],
  );
  const chosen = bars[(selected ?? 0) - 1];
  const track = chosen ? tracks.findIndex((each) => each.bars.includes(chosen)) : 0;
  useLayoutEffect(() => {
    const element = scroller.current;
    if (element && chosen) element.scrollLeft = (chosen.start / span) * element.scrollWidth - element.clientWidth / 2;
  }, [chosen, zoom]);
  const onClick = (event: MouseEvent) => {
    const { n } = (event.target as HTMLElement).dataset;
    if (n) select(Number(n));
  };
  return (
    <section class="timeline" aria-label="Timeline">
      <div class="lanes">
        <label>
          Zoom{" "}
          <input type="range" max={7} value={zoom} onInput={(event) => setZoom(event.currentTarget.valueAsNumber)} />
        </label>
        {height >= 14 ? (
          tracks.map(({ label }, at) => (
            <div key={at} style={{ lineHeight: `${height}px`, height: `${height}px` }}>
              {clip(label, 60)}
            </div>
          ))
        ) : (
          <div>{tracks.length} at once</div>
        )}
      </div>
      {/* biome-ignore lint/a11y: it scrolls, so it takes the focus; the list of steps does the rest by keyboard */}
      <div class="scroller" ref={scroller} role="img" aria-label="When each step ran" tabIndex={0} onClick={onClick}>
        <div
          class="tracks"
          style={{ width: percent(2 ** zoom), height: `${tracks.length * height}px`, lineHeight: `${height - 4}px` }}
        >
          {ticks(span, Math.min(isTimed ? Infinity : span, (innerWidth / 130) * 2 ** zoom)).map((at) => (
            <span key={at} class="tick" style={{ left: percent(at / span) }}>
              {isTimed ? at && duration(at) : `step ${at + 1}`}
            </span>
          ))}
          {drawn}
          {chosen && <div class="cursor" style={box(chosen, track)} />}
        </div>
      </div>
    </section>
  );
}
