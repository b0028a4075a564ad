// Where a run comes from: the server, or the page itself.
import { useEffect, useState } from "preact/hooks";
import type { Detail, Outline, Raw, Summary } from "./types";
import { type Pack, Unpacker } from "./unpack";

export interface RunData {
  outline(): Promise<Outline>;
  summary(): Promise<Summary>;
  detail(n: number): Promise<Detail>;
  raw(n: number): Promise<Raw | null>;
  whole(): Promise<Unpacker>;
}

export interface ExportedRun {
  outline: Outline;
  summary: Summary;
  pack: Pack;
}

const embedded = JSON.parse(document.getElementById("data")?.textContent ?? "null");
/** The runs of an exported page. If it has several, each is known by its place, from 1. */
export const exported: { runs: ExportedRun[]; withheld: boolean } | null = embedded && {
  runs: embedded.runs ?? [embedded],
  withheld: embedded.withheld,
};

export async function ask<T>(question: string, query: Record<string, string> = {}): Promise<T> {
  const response = await fetch(`${question}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The viewer has stopped. Start it again with: dejarun view");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export function runData(run: string): RunData {
  if (exported) {
    const found = exported.runs[Number(run || 1) - 1];
    if (!found) throw new Error(`This page has no run ${run}`);
    const { outline, summary, pack } = found;
    const steps = new Unpacker(pack);
    return {
      outline: async () => outline,
      summary: async () => summary,
      detail: async (n) => steps.detail(n),
      raw: async (n) => steps.raw(n),
      whole: async () => steps,
    };
  }
  let whole: Unpacker | undefined;
  return {
    outline: () => ask("outline", { run }),
    summary: () => ask("summary", { run }),
    detail: (n) => ask("step", { run, n: `${n}` }),
    raw: (n) => ask("raw", { run, n: `${n}` }),
    whole: async () => {
      whole ??= new Unpacker(await ask("pack", { run }));
      return whole;
    },
  };
}

export interface Loading<T> {
  value?: T;
  error?: string;
  stale: boolean;
}

const loads = new Set<unknown>();

/** Whether any part of the page still waits for its content. */
export const isLoading = () => loads.size > 0;

/** Keeps the last value while the next one loads. `wait` milliseconds let a held key pass without a request. */
export function useLoaded<T>(load: () => Promise<T>, key: string, wait = 0): Loading<T> {
  const [state, setState] = useState<{ key?: string; value?: T; error?: string }>({});
  useEffect(() => {
    let wanted = true;
    const start = () =>
      load()
        .finally(() => loads.delete(start))
        .then(
          (value) => wanted && setState({ key, value }),
          (error: Error) => wanted && setState({ key, error: error.message }),
        );
    loads.add(start);
    const timer = setTimeout(start, state.key === undefined ? 0 : wait);
    return () => {
      wanted = false;
      loads.delete(start);
      clearTimeout(timer);
    };
  }, [key]);
  return { ...state, stale: state.key !== key };
}
