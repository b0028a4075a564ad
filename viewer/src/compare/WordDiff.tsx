import { diffWordsWithSpace } from "diff";
import { useMemo } from "preact/hooks";
import { clip, inert, number } from "../format";

interface Piece {
  value: string;
  added?: boolean;
  removed?: boolean;
}

const [CONTEXT, LONGEST, MOST_PIECES] = [160, 8000, 2000];

function pieces(a: string, b: string): Piece[] {
  const shorter = Math.min(a.length, b.length);
  let [start, end] = [0, 0];
  while (start < shorter && a[start] === b[start]) start++;
  start = Math.max(0, start - 40);
  while (end < shorter - start && a[a.length - 1 - end] === b[b.length - 1 - end]) end++;
  end = Math.max(0, end - 40);
  const [was, now] = [a.slice(start, a.length - end), b.slice(start, b.length - end)];
  const middle = was.length + now.length < 400_000 ? diffWordsWithSpace(was, now, { timeout: 200 }) : undefined;
  const whole = [
    { value: was, removed: true },
    { value: now, added: true },
  ];
  return [
    { value: a.slice(0, start) },
    ...(middle && middle.length < MOST_PIECES ? middle : whole),
    { value: a.slice(a.length - end) },
  ];
}

function Side({ all, side }: { all: Piece[]; side: "A" | "B" }) {
  return (
    <div class="text mono" data-side={side}>
      {all.map(({ value, added, removed }, at) => {
        if (removed) return side === "A" && value ? <del key={at}>{clip(value, LONGEST)}</del> : null;
        if (added) return side === "B" && value ? <ins key={at}>{clip(value, LONGEST)}</ins> : null;
        if (value.length < 3 * CONTEXT) return inert(value);
        return (
          <span key={at}>
            {inert(value.slice(0, CONTEXT))}
            <span class="tag">{number(value.length - 2 * CONTEXT)} characters alike</span>
            {inert(value.slice(-CONTEXT))}
          </span>
        );
      })}
    </div>
  );
}

export function WordDiff({ a, b }: { a: string; b: string }) {
  const all = useMemo(() => pieces(a, b), [a, b]);
  return (
    <div class="sides">
      <Side all={all} side="A" />
      <Side all={all} side="B" />
    </div>
  );
}
