import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Loading } from "../data";
import { clip, inert } from "../format";
import type { Row } from "../types";

type Children = { children: ComponentChildren };
type FirstOfProps<T> = { items: T[]; first: number; kind: string; children(item: T): ComponentChildren };

export function Pane({ title, aside, children }: { title: string; aside?: ComponentChildren } & Children) {
  return (
    <section class="pane" aria-label={title}>
      <div class="pane-head">
        <h3>{title}</h3>
        {aside}
      </div>
      {children}
    </section>
  );
}

/** Its content is built only once it is open. */
export function Folded({ title, children }: { title: string } & Children) {
  const [isOpen, setOpen] = useState(false);
  return (
    <details class="folded" onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>{clip(title, 300)}</summary>
      {isOpen && children}
    </details>
  );
}

/** Leaves out the facts that have no value. */
export function Facts({ facts }: { facts: [string, ComponentChildren][] }) {
  return (
    <dl class="facts">
      {facts.map(([name, value]) =>
        value ? (
          <div key={name}>
            <dt>{clip(name, 100)}</dt>
            <dd>{typeof value === "string" ? clip(value, 2000) : value}</dd>
          </div>
        ) : null,
      )}
    </dl>
  );
}

/** What stands in for a value that has not come. `heading` is for a whole view. */
export function Waiting({ on, heading }: { on: Loading<unknown>; heading?: string }) {
  return (
    <div class={heading && "page"}>
      {heading && <h1 class={on.error ? undefined : "unseen"}>{on.error ? `${heading} cannot be opened` : heading}</h1>}
      <p role={on.error ? "alert" : "status"} class={on.error ? "notice bad" : "dim"}>
        {inert(on.error ?? "Loading…")}
      </p>
    </div>
  );
}

export function Command({ title, text }: { title: string; text: string }) {
  const [copied, setCopied] = useState("");
  const copy = () => navigator.clipboard?.writeText(inert(text)).then(() => setCopied(text));
  return (
    <div class="command">
      <span class="dim">{title}</span>
      <button type="button" class="quiet" aria-label={`Copy: ${title}`} onClick={copy}>
        {copied === text ? "Copied" : "Copy"}
      </button>
      <code>{inert(text)}</code>
    </div>
  );
}

export function Labels({ labels }: { labels: Record<string, string> }) {
  return (
    <>
      {Object.entries(labels).map(([name, value]) => (
        <span key={name} class="tag">
          {clip(`${name}=${value}`, 80)}
        </span>
      ))}
    </>
  );
}

export function Origin({ row }: { row: Row }) {
  const known = ["edited", "live", "absorbed"].includes(row.origin);
  return <span class={`tag ${known ? row.origin : ""}`}>{known ? row.origin : "taped"}</span>;
}

/** A list's first items, and a button for the rest. */
export function FirstOf<T>({ items, first, kind, children }: FirstOfProps<T>) {
  const [most, setMost] = useState(first);
  return (
    <>
      <ul class={kind}>{items.slice(0, most).map(children)}</ul>
      {items.length > most && (
        <button type="button" class="wide" onClick={() => setMost(items.length)}>
          {items.length - most} more
        </button>
      )}
    </>
  );
}
