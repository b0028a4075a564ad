// The address after `#` says what is shown, so that every step has a link.
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { exported } from "./data";

type Part = string | number | null | undefined;

export const link = (...parts: Part[]) =>
  `#/${parts.flatMap((part) => (part ? encodeURIComponent(part) : [])).join("/")}`;
export const stepLink = (run: string, step?: Part) => (exported ? link("step", step) : link("run", run, step));

/** Stepping through a run does not fill the browser's history. */
export function go(address: string, keep = false) {
  history[keep ? "pushState" : "replaceState"](null, "", address);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

function current(): string[] {
  try {
    return location.hash.split("?")[0]?.split("/").slice(1).map(decodeURIComponent) ?? [];
  } catch {
    return [];
  }
}

export function useRoute(): string[] {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const update = () => setRoute(current());
    addEventListener("hashchange", update);
    update();
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}

export function useKeys(actions: Record<string, (() => void) | undefined>) {
  useLayoutEffect(() => {
    const listener = (event: KeyboardEvent) => {
      const isTyping = (event.target as Element).matches("input:not([type=checkbox], [type=range]), select");
      const action = actions[event.key];
      if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    };
    addEventListener("keydown", listener);
    return () => removeEventListener("keydown", listener);
  });
}

export function useTitle(title: string) {
  useEffect(() => {
    document.title = `${title} · dejarun`;
  }, [title]);
}
