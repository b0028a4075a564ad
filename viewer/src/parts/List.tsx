import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useKeys } from "../navigation";

const HEIGHT = 48;
const SPARE = 12;

interface Props {
  label: string;
  length: number;
  /** An index, or -1. */
  selected: number;
  select(index: number): void;
  row(index: number): ComponentChildren;
}

/** A list box that builds only the rows in sight. `j` and `k` move in it from anywhere. */
export function List({ label, length, selected, select, row }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const [top, setTop] = useState(0);
  const move = (to: number) => length > 0 && select(Math.max(0, Math.min(length - 1, to)));
  useKeys({ j: () => move(selected + 1), k: () => move(selected - 1) });
  useLayoutEffect(() => {
    const element = box.current;
    if (!element || selected < 0) return;
    const [y, room] = [selected * HEIGHT - element.scrollTop, element.clientHeight];
    if (y < 0 || y + HEIGHT > room) element.scrollTop = selected * HEIGHT - (room - HEIGHT) / 2;
    setTop(element.scrollTop);
  }, [selected]);
  const onKeyDown = (event: KeyboardEvent) => {
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: length, Home: -length }[event.key];
    if (by === undefined) return;
    event.preventDefault();
    move(selected + by);
  };
  const first = Math.max(0, Math.floor(top / HEIGHT) - SPARE);
  const count = Math.min(length - first, Math.ceil(innerHeight / HEIGHT) + 2 * SPARE);
  const shown = [...new Set([...Array.from({ length: count }, (_, at) => first + at), selected])];
  if (!length) return <p class="dim list">No steps.</p>;
  return (
    <div
      ref={box}
      class="list"
      role="listbox"
      tabIndex={0}
      aria-label={label}
      aria-activedescendant={selected < 0 ? undefined : `row-${selected}`}
      onKeyDown={onKeyDown}
      onScroll={(event) => setTop(event.currentTarget.scrollTop)}
    >
      <div style={{ height: `${length * HEIGHT}px` }}>
        {shown.map((at) =>
          at < 0 ? null : (
            // biome-ignore lint/a11y: the list box keeps the focus, and handles the keys
            <div
              key={at}
              id={`row-${at}`}
              role="option"
              aria-selected={at === selected}
              aria-setsize={length}
              aria-posinset={at + 1}
              style={{ top: `${at * HEIGHT}px`, height: `${HEIGHT}px` }}
              onClick={() => select(at)}
            >
              {row(at)}
            </div>
          ),
        )}
      </div>
    </div>
  );
}
