// Links between views, and the keys that move in them.
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { type Options, optionsOf, pathOf, setAddress, withOptions } from "./address";
import { exported } from "./data";
import { restoreScrolling, saveScrollingSoon, stopRestoring } from "./scrolling";
import { settleTheme } from "./theme";

type Part = string | number | null | undefined;

export const link = (...parts: Part[]) =>
  `#/${parts.flatMap((part) => (part ? encodeURIComponent(part) : [])).join("/")}`;
export const stepLink = (run: string, step?: Part) => (exported && !run ? link("step", step) : link("run", run, step));

/** Stepping through a run does not fill the browser's history. */
export function go(address: string, keep = false) {
  setAddress(address, keep);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Changes options of the view that is shown, such as its filters. */
export const setOptions = (options: Options) => go(withOptions(location.hash, options));

export interface Route {
  path: string[];
  options: Options;
}

function current(): Route {
  const options = optionsOf(location.hash);
  try {
    return { path: pathOf(location.hash).split("/").slice(1).map(decodeURIComponent), options };
  } catch {
    return { path: [], options };
  }
}

export function useRoute(): Route {
  const [route, setRoute] = useState(current);
  useLayoutEffect(() => {
    // The browser's own events are trusted: a link, Back or a pasted address. Those of `go` are not.
    const update = (event?: Event) => {
      settleTheme();
      if (!event || event.isTrusted) restoreScrolling();
      else stopRestoring();
      saveScrollingSoon();
      setRoute(current());
    };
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
