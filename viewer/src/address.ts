// The address after `#` says all that is shown: a path for the view, then options such as filters or the theme.
// It names neither the port nor the token, so it also holds in a new server.

export type Options = Record<string, string | undefined>;

/** Marks the entries of the browser's history that this page has been on. */
const VISITED = "visited";

export const isRevisit = () => history.state === VISITED;
export const pathOf = (address: string) => address.split("?")[0] || "#/";
export const optionsOf = (address: string) => Object.fromEntries(new URLSearchParams(address.replace(/^[^?]*/, "")));

/** The address with these options too. An empty one is taken out. */
export function withOptions(address: string, options: Options): string {
  const given = Object.entries({ ...optionsOf(address), ...options }).filter(([, value]) => value);
  return given.length ? `${pathOf(address)}?${new URLSearchParams(given as string[][])}` : pathOf(address);
}

export function setAddress(address: string, isNewEntry = false) {
  if (isNewEntry) history.pushState(VISITED, "", address);
  else if (address !== location.hash || !isRevisit()) history.replaceState(VISITED, "", address);
}

/** Notes in the address what the page already shows. */
export function noteOptions(options: Options) {
  const address = withOptions(location.hash, options);
  setAddress(address === "#/" ? location.hash && address : address);
}
