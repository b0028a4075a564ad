import { useEffect, useState } from "preact/hooks";
import type { RunData } from "../data";
import { clip } from "../format";
import { useKeys } from "../navigation";
import type { Outline } from "../types";
import { originOf } from "./origin";
import { placeOf } from "./values";

export interface Trace {
  n: number;
  text: string;
  note: string;
}

function selectedText(): string {
  const selection = getSelection();
  const node = selection?.anchorNode;
  const element = node instanceof Element ? node : node?.parentElement;
  return element?.closest("[data-traceable]") ? String(selection).trim() : "";
}

/** Offers to follow the selected text back to where it came from. */
export function Tracing({ data, outline, found }: { data: RunData; outline: Outline; found(trace: Trace): void }) {
  const [text, setText] = useState("");
  const [status, setStatus] = useState("");
  useEffect(() => {
    const update = () => {
      setText(selectedText());
      setStatus("");
    };
    document.addEventListener("selectionchange", update);
    return () => document.removeEventListener("selectionchange", update);
  }, []);
  const trace = async () => {
    const text = selectedText();
    if (!text) return;
    setStatus("Searching the run…");
    try {
      const origin = originOf(text, outline, await data.whole());
      if (!origin) return setStatus("No step holds it as a whole value. Select one word, number or phrase.");
      const isOwn = ["prompt", "request", "arguments"].includes(origin.where);
      const author = placeOf(text, outline.command) >= 0 ? " It is on the command line." : " No earlier step holds it.";
      getSelection()?.removeAllRanges();
      found({ n: origin.n, text, note: `first appears in this step's ${origin.where}.${isOwn ? author : ""}` });
    } catch (error) {
      setStatus((error as Error).message);
    }
  };
  useKeys({ o: trace });
  if (!text) return null;
  return (
    <div class="tracing" role="status">
      <span>{status || `“${clip(text, 40)}”`}</span>
      <button type="button" class="primary" onMouseDown={(event) => event.preventDefault()} onClick={trace}>
        Where did this come from?
      </button>
    </div>
  );
}
