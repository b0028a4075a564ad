const ACTIVE = /(?![\t\n]|\r\n)[\p{Cc}\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;

/** Spells out the characters that would hide or reorder text. */
export const inert = (text: string) =>
  text.replace(ACTIVE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

export const clip = (text: string, most: number) => inert(text.length > most ? `${text.slice(0, most)}…` : text);
export const number = (value: number) => value.toLocaleString("en-US");
export const counted = (value: number, noun: string) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const moment = (iso: string) => iso && `${iso.slice(0, 19).replace("T", " ")} UTC`;
export const percent = (share: number) => `${share * 100}%`;
export const asText = (value: unknown) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));
export const isFields = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !Array.isArray(value);

export function duration(seconds: number): string {
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return seconds < 0.001 ? "<1 ms" : `${Math.round(seconds * 1000)} ms`;
}

/** Dollars, to the cent or to two figures. */
export function money(usd: number | null | undefined): string {
  if (usd === null || usd === undefined) return "unknown";
  const digits = usd > 0 ? Math.min(20, Math.max(2, 1 - Math.floor(Math.log10(usd)))) : 2;
  return `$${usd.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function ordinal(n: number): string {
  const endings: Record<string, string> = { one: "st", two: "nd", few: "rd" };
  return `${n}${endings[new Intl.PluralRules("en", { type: "ordinal" }).select(n)] ?? "th"}`;
}

/** The class that colours a kind of step. A tape's own text never becomes one. */
export const hue = (kind: string) =>
  `hue-${["model", "tool", "http", "db", "note", "process"].includes(kind) ? kind : "other"}`;
