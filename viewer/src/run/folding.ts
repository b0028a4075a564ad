// The list of steps, with each stretch of bookkeeping as one line until it is opened.
import type { Fold, Outline, Row } from "../types";

export type Item = { row: Row; fold?: undefined } | { row?: undefined; fold: Fold; isOpen: boolean };

export const foldAround = (folds: Fold[], n: number | undefined) =>
  folds.find((fold) => n !== undefined && fold.first <= n && n <= fold.last);

/** An open fold keeps its line, with which it is closed again. */
export function itemsOf({ steps, folds }: Outline, opened: Fold[]): Item[] {
  const starting = new Map(folds.map((fold) => [fold.first, fold]));
  const items: Item[] = [];
  let hiddenTo = 0;
  for (const row of steps) {
    const fold = starting.get(row.n);
    if (fold) {
      const isOpen = opened.includes(fold);
      items.push({ fold, isOpen });
      if (!isOpen) hiddenTo = fold.last;
    }
    if (row.n > hiddenTo) items.push({ row });
  }
  return items;
}
