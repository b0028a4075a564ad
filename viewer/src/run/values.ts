// Finds a text where it stands whole: ORD-1 is not in ORD-12, nor 500 in 2500 or in 500.25.

// In scripts without spaces, each character stands alone.
const LETTER = String.raw`(?:(?![\u0e00-\u0eff\u3040-\u9fff])[\p{L}\p{M}\p{N}_])`;
const JOINT = String.raw`(?:-|(?<=\d)\.(?=\d)|(?<=\d),(?=\d{3}(?!\d)))`;
const TOKEN = new RegExp(String.raw`${LETTER}+(?:${JOINT}${LETTER}+)*|[^\s"'\\]`, "gu");

/** An amount is the same with or without its commas and its last zeros. */
const plain = (token: string) =>
  /^\d[\d,]*(\.\d+)?$/.test(token) ? token.replaceAll(",", "").replace(/\.0*$|(\.\d*[1-9])0+$/, "$1") : token;

/** Without the quotes, escapes and spaces that a value gains and loses as it is passed on. */
export function tokensOf(text: string): string {
  const unescaped = text
    .replace(/\\+u([0-9a-f]{4})/gi, (_, code) => String.fromCharCode(Number.parseInt(code, 16)))
    .replace(/\\+[nrt]/g, " ");
  const tokens = unescaped.match(TOKEN);
  return tokens ? ` ${tokens.map(plain).join(" ")} ` : "";
}

/** The first place at which `sought` is spelled out and is no part of a longer value, or -1. */
export function placeOf(sought: string, text: string): number {
  const whole = tokensOf(sought);
  for (let at = whole ? text.indexOf(sought) : -1; at >= 0; at = text.indexOf(sought, at + 1)) {
    const end = at + sought.length;
    const around =
      text.slice(Math.max(0, at - 2), end) + (/^[\w-]*(?:[.,]\d+)?/.exec(text.slice(end, end + 40))?.[0] ?? "");
    if (tokensOf(around).includes(whole)) return at;
  }
  return -1;
}
