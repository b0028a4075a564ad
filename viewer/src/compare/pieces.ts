// Cuts two texts into the pieces that both have, that only A has, and that only B has.
import { diffArrays, diffWordsWithSpace } from "diff";

export interface Piece {
  value: string;
  added?: boolean;
  removed?: boolean;
}

/** The time that a search takes grows with the square of its edits. */
const LIMIT = { maxEditLength: 1000 };

const sentences = (text: string) => text.match(/[^\n.!?]*[\n.!?]+|[^\n.!?]+/g) ?? [];

function byWords(a: string, b: string): Piece[] {
  return (
    diffWordsWithSpace(a, b, LIMIT) ?? [
      { value: a, removed: true },
      { value: b, added: true },
    ]
  );
}

/** Sentences that replace as many others are compared one by one. */
function replaced(was: string[], now: string[]): Piece[] {
  if (was.length !== now.length) return byWords(was.join(""), now.join(""));
  return was.flatMap((sentence, at) => byWords(sentence, now[at] ?? ""));
}

function bySentences(a: string, b: string): Piece[] {
  const [was, now] = [sentences(a), sentences(b)];
  const blocks = diffArrays(was, now, LIMIT);
  if (!blocks) return replaced(was, now);
  return blocks.flatMap(({ value, added, removed }, at) => {
    const [before, after] = [blocks[at - 1], blocks[at + 1]];
    if (removed && after?.added) return replaced(value, after.value);
    return added && before?.removed ? [] : [{ value: value.join(""), added, removed }];
  });
}

/** The words where the texts start and end alike are set aside first, since a text may have millions. */
export function pieces(a: string, b: string): Piece[] {
  const shorter = Math.min(a.length, b.length);
  let [start, end] = [0, 0];
  while (start < shorter && a[start] === b[start]) start++;
  start = Math.max(0, start - 40);
  while (end < shorter - start && a[a.length - 1 - end] === b[b.length - 1 - end]) end++;
  end = Math.max(0, end - 40);
  const [was, now] = [a.slice(start, a.length - end), b.slice(start, b.length - end)];
  const middle = (was.length + now.length < 400_000 && diffWordsWithSpace(was, now, LIMIT)) || bySentences(was, now);
  return [{ value: a.slice(0, start) }, ...middle, { value: a.slice(a.length - end) }];
}
