import { useMemo, useState } from "preact/hooks";
import { inert, number } from "../format";
import { type Piece, pieces } from "./pieces";

const CONTEXT = 160; // characters, at each end of a long passage that both have
const [AT_ONCE, PIECES_AT_ONCE] = [100_000, 6000]; // more would freeze the page, so a button adds them

/** A passage that shows `first` characters at each end, and more at each press of its button. */
function Passage({ text, first, rest }: { text: string; first: number; rest: string }) {
  const [shown, setShown] = useState(first);
  const hidden = text.length - shown - first;
  if (hidden < first) return <>{inert(text)}</>;
  return (
    <>
      {inert(text.slice(0, shown))}
      <button type="button" class="tag" onClick={() => setShown(shown + AT_ONCE)}>
        {number(hidden)} {rest}
      </button>
      {inert(text.slice(-first))}
    </>
  );
}

function Side({ all, side }: { all: Piece[]; side: "A" | "B" }) {
  return (
    <div class="text mono" data-side={side}>
      {all.map(({ value, added, removed }, at) => {
        if (!added && !removed) return <Passage key={at} text={value} first={CONTEXT} rest="characters alike" />;
        if (!value || side !== (removed ? "A" : "B")) return null;
        const changed = <Passage text={value} first={AT_ONCE} rest="more changed characters" />;
        return removed ? <del key={at}>{changed}</del> : <ins key={at}>{changed}</ins>;
      })}
    </div>
  );
}

export function WordDiff({ a, b }: { a: string; b: string }) {
  const all = useMemo(() => pieces(a, b), [a, b]);
  const [most, setMost] = useState(PIECES_AT_ONCE);
  return (
    <>
      <div class="sides">
        <Side all={all.slice(0, most)} side="A" />
        <Side all={all.slice(0, most)} side="B" />
      </div>
      {all.length > most && (
        <button type="button" class="wide" onClick={() => setMost(most + PIECES_AT_ONCE)}>
          Show more of both texts
        </button>
      )}
    </>
  );
}
