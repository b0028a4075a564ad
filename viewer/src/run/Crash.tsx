import { clip } from "../format";
import { Pane } from "../parts/Basics";
import type { Frame } from "../types";
import { Lines } from "./About";

/** The traceback of the exception that ended a run. Its last frame raised it. */
export function Crash({ frames }: { frames: Frame[] }) {
  if (!frames.length) return null;
  return (
    <Pane title="Where it crashed">
      <ol class="frames mono">
        {frames.map(({ site, function: name, own, source }, at) => (
          <li key={at} class={own ? undefined : "dim"}>
            {clip(`${site} in ${name}`, 300)} {at === frames.length - 1 && <span class="tag bad">raised here</span>}
            {source && <Lines source={source} />}
          </li>
        ))}
      </ol>
    </Pane>
  );
}
