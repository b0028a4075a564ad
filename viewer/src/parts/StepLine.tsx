import type { ComponentChildren } from "preact";
import { clip, hue } from "../format";
import type { Row } from "../types";
import { Origin } from "./Basics";

interface Props {
  row: Row;
  isFork: boolean;
  figure?: string;
  tags?: ComponentChildren;
}

/** A step in two short lines. */
export function StepLine({ row, isFork, figure, tags }: Props) {
  return (
    <div class={`line ${hue(row.kind)} ${row.inside ? "nested" : ""}`}>
      <span class="n">{row.n}</span>
      <div>
        <span class="kind">{clip(row.kind, 12)}</span>
        <span class="title">{clip(row.title, 200)}</span>
        <span class="figure">{figure}</span>
      </div>
      <div>
        <span class={row.problem ? "brief failed" : "brief"}>
          {clip(row.problem ? `✕ ${row.problem}` : row.brief || (row.inside ? `in step ${row.inside}` : ""), 200)}
        </span>
        {row.retry_of && <span class="tag warn">retry of {row.retry_of}</span>}
        {row.hosted && <span class="tag">by the provider</span>}
        {tags}
        {isFork && <Origin row={row} />}
      </div>
    </div>
  );
}
