import { useMemo, useState } from "preact/hooks";
import { exported, type RunData, runData, useLoaded } from "../data";
import { clip, counted, duration, moment } from "../format";
import { go, link, stepLink, useKeys, useTitle } from "../navigation";
import { Labels, Waiting } from "../parts/Basics";
import type { Outline } from "../types";
import { foldAround } from "./folding";
import { layOut } from "./layout";
import { RunSummary } from "./RunSummary";
import { Step } from "./Step";
import { StepList } from "./StepList";
import { Timeline } from "./Timeline";
import { type Trace, Tracing } from "./Tracing";

function Heading({ run, outline, isTimed }: { run: string; outline: Outline; isTimed: boolean }) {
  const { id, failed, complete, divergence, parent, parent_key, flags, steps } = outline;
  const state = divergence ? "diverged" : !complete ? "incomplete" : failed ? "failed" : "ended well";
  const figures = [
    counted(steps.length, "step"),
    isTimed && duration(outline.seconds),
    isTimed && moment(outline.started),
  ];
  return (
    <div class="heading">
      <h1>Run {clip(id, 80)}</h1>
      {(failed || !outline.imported) && <span class={`tag ${failed ? "bad" : "good"}`}>{state}</span>}
      {outline.imported && <span class="tag">imported</span>}
      <span class="dim">{figures.filter(Boolean).join(" · ")}</span>
      <Labels labels={outline.labels} />
      {parent && (
        <span class="parent">
          Made from {parent_key ? <a href={stepLink(parent_key)}>{clip(parent, 80)}</a> : clip(parent, 80)}
          {flags && (
            <span class="dim">
              {" with "}
              <code>{clip(flags, 400)}</code>
            </span>
          )}{" "}
          {parent_key && <a href={link("compare", parent_key, run)}>Compare with it</a>}
        </span>
      )}
    </div>
  );
}

function Opened({ run, data, outline, step }: { run: string; data: RunData; outline: Outline; step?: string }) {
  const layout = useMemo(() => layOut(outline), [outline]);
  const [isPlaying, setPlaying] = useState(false);
  const [trace, setTrace] = useState<Trace>();
  const { steps } = outline;
  const n = step === "summary" ? undefined : step ? Number(step) : (outline.opens ?? undefined);
  const show = (to: number | string) => go(stepLink(run, to));
  const select = (to: number | string) => {
    setPlaying(false);
    show(to);
  };
  const play = () => {
    if (!isPlaying && (!n || n >= steps.length)) show(Math.min(next(0), steps.length));
    setPlaying(!isPlaying && steps.length > 0);
  };
  const errors = steps.filter((row) => row.problem);
  const nextError = () => errors[0] && select((errors.find((row) => row.n > (n ?? 0)) ?? errors[0]).n);
  useKeys({ p: play, e: nextError, s: () => select("summary") });
  useTitle(`${n ? `Step ${n} of ` : ""}${outline.id}`);
  const next = (from: number) => {
    const fold = foldAround(outline.folds, from + 1);
    return fold && fold.first > from ? fold.last + 1 : from + 1;
  };
  const played = () => (n && next(n) <= steps.length ? show(next(n)) : setPlaying(false));
  const found = (trace: Trace) => {
    setTrace(trace);
    go(stepLink(run, trace.n), true);
  };
  return (
    <div class="run">
      <Heading run={run} outline={outline} isTimed={layout.isTimed} />
      {steps.length > 0 && !exported?.withheld && <Timeline layout={layout} selected={n} select={select} />}
      <div class="split">
        <div class="steps">
          <div class="toolbar">
            {exported && run && <a href="#/">All runs</a>}
            <button type="button" aria-pressed={n === undefined} onClick={() => select("summary")}>
              Summary
            </button>
            <button type="button" disabled={!steps.length} onClick={play}>
              <span class={isPlaying ? "icon pause" : "icon play"} />
              {isPlaying ? "Pause" : "Play"}
            </button>
            {errors.length > 0 && (
              <button type="button" onClick={nextError}>
                Next error ({errors.length})
              </button>
            )}
          </div>
          <StepList outline={outline} isTimed={layout.isTimed} n={n} select={select} />
          <p class="keys">
            <kbd>j</kbd> <kbd>k</kbd> step <kbd>e</kbd> error <kbd>p</kbd> play <kbd>s</kbd> summary <kbd>o</kbd> trace
            selection
          </p>
        </div>
        {/* biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls */}
        <section class="detail" aria-label="Details" tabIndex={0}>
          {n === undefined ? (
            <RunSummary run={run} data={data} outline={outline} isTimed={layout.isTimed} />
          ) : (
            <Step {...{ run, data, outline, layout, n, trace }} played={isPlaying ? played : undefined} />
          )}
        </section>
      </div>
      <Tracing data={data} outline={outline} found={found} />
    </div>
  );
}

/** `step` is a number or "summary". Without it, the run opens where it first went wrong. */
export function Run({ run, step }: { run: string; step?: string }) {
  const data = useMemo(() => runData(run), [run]);
  const loading = useLoaded(data.outline, run);
  if (!loading.value) return <Waiting on={loading} heading="This run" />;
  return <Opened run={run} data={data} outline={loading.value} step={step} />;
}
