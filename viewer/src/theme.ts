// The theme that the reader chose. It is in every address, and the browser remembers it for new tabs.
import { isRevisit, noteOptions, optionsOf } from "./address";

const root = document.documentElement.dataset;

export const isDark = () => (root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);

/** A browser may refuse a page its storage. The address then does alone. */
function stored(theme?: string): string | null {
  try {
    if (theme) localStorage.setItem("dejarun-theme", theme);
    return localStorage.getItem("dejarun-theme");
  } catch {
    return null;
  }
}

export function chooseTheme(theme: "light" | "dark") {
  root.theme = theme;
  stored(theme);
  noteOptions({ theme });
}

/** A new link brings its own theme. Going back keeps the present one. */
export function settleTheme() {
  const linked = optionsOf(location.hash).theme;
  const candidates = isRevisit() ? [root.theme, linked, stored()] : [linked, root.theme, stored()];
  const theme = candidates.find((each) => each === "light" || each === "dark");
  if (theme) root.theme = theme;
  noteOptions({ theme });
}
