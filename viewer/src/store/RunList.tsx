import { useRef, useState } from "preact/hooks";
import { ask, useLoaded } from "../data";
import { clip, counted, duration, moment, money, number } from "../format";
import { go, link, stepLink, useKeys, useTitle } from "../navigation";
import { Labels, Waiting } from "../parts/Basics";
import type { Runs, StoredRun } from "../types";

const AGES = { "1": "the last hour", "24": "the last day", "168": "the last week", "720": "the last 30 days" };

function outcome({ running, failed, problem, path, exception, status }: StoredRun): [string, string] {
  if (running) return ["warn", "running"];
  if (problem && path) return ["bad", problem.includes("incomplete") ? "incomplete" : "unreadable"];
  return failed ? ["bad", exception?.split(/[.:]/).at(-1) ?? `failed ${status ?? ""}`] : ["good", "ok"];
}

function Entry({ run, isPicked, pick }: { run: StoredRun; isPicked: boolean; pick(): void }) {
  const [style, words] = outcome(run);
  const tokens = run.tokens.input + run.tokens.output;
  return (
    <tr>
      <td>{run.path && <input type="checkbox" aria-label={`Pick ${run.id}`} checked={isPicked} onChange={pick} />}</td>
      <td>
        {run.path ? <a href={stepLink(run.id)}>{clip(run.id, 80)}</a> : clip(run.id, 80)}{" "}
        {(!run.path || run.pinned) && <span class="tag">{run.path ? "pinned" : "summary only"}</span>}
        <div class="dim">{clip(run.name.replace(/^\S*\/(python\S*)/, "$1"), 70)}</div>
        <Labels labels={run.labels} />
      </td>
      <td>
        <span class={`tag ${style}`}>{clip(words, 30)}</span>
      </td>
      <td class="roomy when">{moment(run.started)}</td>
      <td class="roomy">
        {clip(run.models.join(", "), 80)}
        <div class="dim">{clip(run.tools.join(", "), 80)}</div>
      </td>
      <td class="roomy figure">{number(run.steps)}</td>
      <td class="roomy figure">{tokens ? number(tokens) : ""}</td>
      <td class="roomy figure">{run.usd === null ? "" : money(run.usd)}</td>
      <td class="roomy figure">{run.seconds ? duration(run.seconds) : ""}</td>
    </tr>
  );
}

/** The filters are kept in the address, so that going back finds them again. */
export function RunList() {
  const [query, setQuery] = useState(() => Object.fromEntries(new URLSearchParams(location.hash.split("?")[1])));
  const [picked, setPicked] = useState<string[]>([]);
  const search = useRef<HTMLInputElement>(null);
  const loading = useLoaded(() => ask<Runs>("runs", query), JSON.stringify(query), 250);
  const runs = loading.value;
  const set = (name: string, value: string) => {
    const next = Object.fromEntries(Object.entries({ ...query, [name]: value }).filter(([, each]) => each));
    setQuery(next);
    go(`#/?${new URLSearchParams(next)}`);
  };
  const field = (name: string) => ({
    value: query[name] ?? "",
    onInput: (event: { currentTarget: { value: string } }) => set(name, event.currentTarget.value),
  });
  const choice = (name: string, any: string, options: string[][]) => (
    <select aria-label={any.replace("Any", "Filter by")} {...field(name)}>
      {[["", any], ...options].map(([value = "", title = value]) => (
        <option key={value} value={value}>
          {clip(title, 40)}
        </option>
      ))}
    </select>
  );
  const named = (name: string, all: string[] = []) =>
    [...new Set([...all, query[name] ?? ""])].filter(Boolean).map((each) => [each]);
  const pick = (id: string) =>
    setPicked(picked.includes(id) ? picked.filter((each) => each !== id) : [...picked.slice(-1), id]);
  useKeys({ "/": () => search.current?.focus() });
  useTitle("Runs");
  return (
    <div class="page">
      <div class="heading">
        <h1>Runs</h1>
        <span class="dim" role="status">
          {loading.stale ? "Looking…" : runs && `${counted(runs.total, "run")} in ${clip(runs.store, 200)}`}
        </span>
        <button
          type="button"
          class="primary"
          disabled={picked.length < 2}
          onClick={() => go(link("compare", ...picked.toSorted()), true)}
        >
          {picked.length < 2 ? "Pick two to compare" : "Compare"}
        </button>
      </div>
      <search class="filters">
        <input
          ref={search}
          type="search"
          aria-label="Search"
          placeholder="Search everything on the tapes"
          {...field("text")}
        />
        <input aria-label="Labels" placeholder="label=value" {...field("label")} />
        {choice("model", "Any model", named("model", runs?.models))}
        {choice("tool", "Any tool", named("tool", runs?.tools))}
        {choice("hours", "Any time", Object.entries(AGES))}
        <label>
          <input
            type="checkbox"
            checked={"failed" in query}
            onChange={(event) => set("failed", event.currentTarget.checked ? "1" : "")}
          />{" "}
          Failed only
        </label>
      </search>
      {!runs ? (
        <Waiting on={loading} />
      ) : runs.rows.length ? (
        <table aria-busy={loading.stale}>
          <thead>
            <tr>
              <th>
                <span class="unseen">Pick</span>
              </th>
              <th>Run</th>
              <th>Outcome</th>
              <th class="roomy">Started</th>
              <th class="roomy">Models and tools</th>
              <th class="roomy figure">Steps</th>
              <th class="roomy figure">Tokens</th>
              <th class="roomy figure">Cost</th>
              <th class="roomy figure">Time</th>
            </tr>
          </thead>
          <tbody>
            {runs.rows.map((run) => (
              <Entry key={run.id} run={run} isPicked={picked.includes(run.id)} pick={() => pick(run.id)} />
            ))}
          </tbody>
        </table>
      ) : (
        <p class="notice">
          {Object.keys(query).length
            ? "No run matches."
            : "No runs yet. Make one with: dejarun record -- python agent.py"}
        </p>
      )}
      {runs && runs.rows.length < runs.total && (
        <button type="button" class="wide" onClick={() => set("most", `${runs.rows.length * 2}`)}>
          Older runs
        </button>
      )}
    </div>
  );
}
