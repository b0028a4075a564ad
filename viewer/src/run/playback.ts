import { useEffect, useState } from "preact/hooks";
import type { Detail } from "../types";

const [PAUSE, SHORTEST, LONGEST] = [900, 1000, 5000]; // milliseconds

/**
 * The share of a step's reply to show while the run plays. A stream keeps its rhythm, stretched or squeezed to a
 * length that can be watched.
 */
export function usePlayback(detail: Detail | undefined, done: (() => void) | undefined): number {
  const [shown, setShown] = useState({ detail, share: 0 });
  const chunks = detail?.model?.chunks ?? [];
  const isPlaying = Boolean(detail && done);
  const isStream = isPlaying && chunks.length > 1;
  useEffect(() => {
    if (!isPlaying) return;
    const first = chunks[0]?.[0] ?? 0;
    const took = (chunks.at(-1)?.[0] ?? 0) - first;
    const length = isStream ? Math.min(LONGEST, Math.max(SHORTEST, took * 1000)) : 0;
    const timers = (isStream ? chunks : []).map(([time, share]) =>
      setTimeout(() => setShown({ detail, share }), took > 0 ? ((time - first) / took) * length : 0),
    );
    timers.push(setTimeout(() => done?.(), length + PAUSE));
    return () => timers.forEach(clearTimeout);
  }, [detail, isPlaying]);
  if (!isStream) return 1;
  return shown.detail === detail ? shown.share : 0;
}
