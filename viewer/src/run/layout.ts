// Places a run's steps in time and on tracks.
import type { Outline, Row } from "../types";

export interface Bar {
  row: Row;
  start: number;
  end: number;
}

export interface Layout {
  /** If not, as in some imported runs, each step takes one unit. */
  isTimed: boolean;
  span: number;
  bars: Bar[];
  tracks: { label: string; bars: Bar[] }[];
}

const MOST_OWN_TRACKS = 12;

/** Puts each item in the first row where it overlaps nothing. The items come in the order they start. */
function stack<T extends { start: number; end: number }>(items: T[]): T[][] {
  const rows: T[][] = [];
  for (const item of items) {
    const free = rows.find((row) => (row.at(-1) as T).end <= item.start);
    if (free) free.push(item);
    else rows.push([item]);
  }
  return rows;
}

export function layOut({ steps, seconds, lanes, imported }: Outline): Layout {
  const isTimed = seconds > 0 && (!imported || steps.some((row) => (row.seconds ?? 0) >= 0.001));
  const span = isTimed ? seconds : steps.length;
  const bars = steps.map((row): Bar => {
    if (!isTimed) return { row, start: row.n - 1, end: row.n };
    return { row, start: row.start, end: row.seconds === null ? span : row.start + row.seconds };
  });
  const laneOf: number[] = [];
  const byLane = new Map<number, Bar[]>();
  for (const bar of bars) {
    const lane = (bar.row.inside ? laneOf[bar.row.inside] : undefined) ?? bar.row.lane;
    laneOf[bar.row.n] = lane;
    if (!byLane.get(lane)?.push(bar)) byLane.set(lane, [bar]);
  }
  const strips = [...byLane].flatMap(([lane, own]) =>
    stack(own.sort((a, b) => a.start - b.start)).map((bars, at) => ({
      label: at ? "" : laneName(lanes, lane),
      bars,
      start: bars[0]?.start ?? 0,
      end: bars.at(-1)?.end ?? 0,
    })),
  );
  if (strips.length <= MOST_OWN_TRACKS) return { isTimed, span, bars, tracks: strips };
  const tracks = stack(strips.sort((a, b) => a.start - b.start)).map((shared) => ({
    label: shared.length > 1 ? `${shared.length} lanes` : (shared[0]?.label ?? ""),
    bars: shared.flatMap((strip) => strip.bars),
  }));
  return { isTimed, span, bars, tracks };
}

export function laneName(lanes: Outline["lanes"], lane: number): string {
  const label = lanes[lane] ?? (lane ? "lane" : "");
  return lane ? `${label.split(/[.: ]/).at(-1)} #${lane}` : label;
}
