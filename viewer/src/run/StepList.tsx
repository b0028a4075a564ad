import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import { duration, ordinal } from "../format";
import { useKeys } from "../navigation";
import { List } from "../parts/List";
import { StepLine } from "../parts/StepLine";
import type { Fold, Outline } from "../types";
import { foldAround, type Item, itemsOf } from "./folding";

interface Props {
  outline: Outline;
  isTimed: boolean;
  /** The step that is shown. Its fold opens. */
  n: number | undefined;
  select(n: number): void;
}

/** The steps, folded as `dejarun show` folds them. The keys can rest on a fold, and Enter opens or closes it. */
export function StepList({ outline, isTimed, n, select }: Props) {
  const around = foldAround(outline.folds, n);
  const [opened, setOpened] = useState(around ? [around] : []);
  const [restingOn, restOn] = useState<Fold>();
  useLayoutEffect(() => {
    restOn(undefined);
    if (around && !opened.includes(around)) setOpened([...opened, around]);
  }, [n]);
  const items = useMemo(() => itemsOf(outline, opened), [outline, opened]);
  const toggle = (fold: Fold) =>
    setOpened(opened.includes(fold) ? opened.filter((other) => other !== fold) : [...opened, fold]);
  const isInList = () => !document.activeElement?.matches("a, button, summary");
  useKeys({ Enter: restingOn && isInList() ? () => toggle(restingOn) : undefined });
  const choose = (at: number) => {
    const { row, fold } = items[at] as Item;
    restOn(fold);
    if (row) select(row.n);
  };
  const line = (at: number) => {
    const item = items[at] as Item;
    if (item.fold) {
      const { fold, isOpen } = item;
      return (
        // biome-ignore lint/a11y: the list box keeps the focus, and Enter does the same
        <div class={`line fold ${isOpen ? "open" : ""}`} onClick={() => toggle(fold)}>
          <span class="n" role="img" aria-label={isOpen ? "Open" : "Folded"} />
          <span>{`${fold.first} to ${fold.last}: ${fold.text}`}</span>
        </div>
      );
    }
    const { row } = item;
    const figure = isTimed && !row.derived && row.seconds !== null ? duration(row.seconds) : "";
    const tags = isTimed && row.finished && <span class="tag">finished {ordinal(row.finished[0])}</span>;
    return <StepLine row={row} isFork={Boolean(outline.parent)} figure={figure} tags={tags} />;
  };
  const selected = items.findIndex(({ row, fold }) => (restingOn ? fold === restingOn : row && row.n === n));
  return <List label="Steps" length={items.length} selected={selected} select={choose} row={line} />;
}
