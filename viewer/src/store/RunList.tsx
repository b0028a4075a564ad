import { useRef, useState } from "preact/hooks";
import type { Options } from "../address";
import { ask, useLoaded } from "../data";
import { clip, counted, duration, moment, money, number } from "../format";
import { go, link, setOptions, stepLink, useKeys, useTitle } from "../navigation";
import { FirstOf, Labels, Waiting } from "../parts/Basics";
import type { Runs, StoredRun } from "../types";

const AGES = { "1": "the last hour", "24": "the last day", "168": "the last week", "720": "the last 30 days" };

const FILTERS = ["text", "label", "model", "tool", "hours", "failed"];

function Entry({ run, isPicked, pick }: { run: StoredRun; isPicked: boolean; pick(): void }) {
  const style = run.running ? "warn" : run.failed ? "bad" : "good";
  const tokens = run.tokens.input + run.tokens.output;
  return (
    <tr>
      <td>{run.path && <input type="checkbox" aria-label={`Pick ${run.id}`} checked={isPicked} onChange={pick} />}</td>
      <td>
        {run.path ? <a href={stepLink(run.id)}>{clip(run.id, 80)}</a> : clip(run.id, 80)}{" "}
        {!run.path && <span class="tag warn">only a summary was kept</span>}
        {[...(run.pinned ? ["pinned"] : []), ...run.marks].map((mark) => (
          <span key={mark} class="tag">
            {clip(mark, 80)}
          </span>
        ))}
        <div class="dim">{clip(run.name.replace(/^\S*\/(python\S*)/, "$1"), 70)}</div>
        <Labels labels={run.labels} />
        {run.flags.map((flag) => (
          <span key={flag} class="tag bad">
            flagged: {clip(flag, 120)}
          </span>
        ))}
      </td>
      <td>
        <span class={`tag ${style}`}>{clip(run.outcome, 40)}</span>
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

function Unreadable({ problems }: { problems: string[] }) {
  return (
    <div class="notice bad" role="alert">
      <b>{counted(problems.length, "tape")} in the store cannot be read:</b>
      <FirstOf items={problems} first={5} kind="unreadable">
        {(problem) => <li key={problem}>{clip(problem, 1000)}</li>}
      </FirstOf>
    </div>
  );
}

/** `options` has the filters, how many runs to show, and the two that were picked. */
export function RunList({ options }: { options: Options }) {
  const query = Object.fromEntries(
    [...FILTERS, "most"].flatMap((name) => (options[name] ? [[name, options[name]]] : [])),
  );
  const picked = [options.a, options.b].filter((id) => id !== undefined);
  const [refreshes, setRefreshes] = useState(0);
  const search = useRef<HTMLInputElement>(null);
  const loading = useLoaded(() => ask<Runs>("runs", query), JSON.stringify([query, refreshes]), 250);
  const runs = loading.value;
  const set = (name: string, value: string) => setOptions({ [name]: value });
  const refresh = () => setRefreshes(refreshes + 1);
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
  const pick = (id: string) => {
    const [a, b] = picked.includes(id) ? picked.filter((each) => each !== id) : [...picked.slice(-1), id];
    setOptions({ a, b });
  };
  useKeys({ "/": () => search.current?.focus(), r: refresh });
  useTitle("Runs");
  return (
    <div class="page">
      <div class="heading">
        <h1>Runs</h1>
        <span class="dim" role="status">
          {loading.stale ? "Looking…" : runs && `${counted(runs.total, "run")} in ${clip(runs.store, 200)}`}
        </span>
        <button type="button" onClick={refresh}>
          Refresh
        </button>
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
      {runs && runs.unreadable.length > 0 && <Unreadable problems={runs.unreadable} />}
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
          {FILTERS.some((name) => name in query)
            ? "No run matches."
            : runs.unreadable.length
              ? "The store holds no other run."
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
