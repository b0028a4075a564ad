// Everything from a tape is shown through these: as text, a page at a time, or as a bitmap.
import { createContext } from "preact";
import { useContext, useMemo, useState } from "preact/hooks";
import { asText, clip, inert, isFields, number } from "../format";
import { placeOf } from "../run/values";

/** The text whose origin was sought, to mark wherever it shows. */
export const Sought = createContext("");

const PAGE = 20_000;
const BITMAPS = { iVBORw0KGgo: "png", "/9j/": "jpeg", R0lGOD: "gif", UklGR: "webp" };
const MOST_FIELDS = 24;

function bitmap(text: string): string | undefined {
  if (text.length < 60) return;
  const data = text.replace(/^data:image\/\w+;base64,/, "");
  const kind = Object.entries(BITMAPS).find(([start]) => data.startsWith(start))?.[1];
  if (!kind || /[^\w+/=\n-]/.test(data) || (kind === "webp" && data.slice(12, 16) !== "RUJQ")) return;
  return `data:image/${kind};base64,${data.replaceAll("-", "+").replaceAll("_", "/")}`;
}

/** A copy in which each bitmap, moved to `images`, is only named. */
function withoutImages(value: unknown, images: string[]): unknown {
  if (typeof value === "string") {
    const found = images.length < 20 && bitmap(value);
    return found ? `[image ${images.push(found)}]` : value;
  }
  if (Array.isArray(value)) return value.length > 200 ? value : value.map((item) => withoutImages(item, images));
  if (!isFields(value) || Object.keys(value).length > 200) return value;
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, withoutImages(item, images)]));
}

function save(text: string) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  Object.assign(document.createElement("a"), { href, download: "dejarun-value.txt" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function Marked({ text, sought }: { text: string; sought: string }) {
  const at = placeOf(sought, text);
  if (at < 0) return <>{inert(text)}</>;
  return (
    <>
      {inert(text.slice(0, at))}
      <mark>{inert(sought)}</mark>
      {inert(text.slice(at + sought.length))}
    </>
  );
}

export function Text({ text, prose, brief = 4000 }: { text: string; prose?: boolean; brief?: number }) {
  const sought = useContext(Sought);
  const found = useMemo(() => placeOf(sought, text), [text, sought]);
  const [chosen, setPage] = useState<number>();
  const page = chosen ?? (found > brief ? Math.floor(found / PAGE) : undefined);
  const last = Math.ceil(text.length / PAGE) - 1;
  const isBrief = page === undefined && text.length > brief * 1.2;
  const from = (page ?? 0) * PAGE;
  const turn = (label: string, to: number) => (
    <button type="button" disabled={to < 0 || to > last || to === page} onClick={() => setPage(to)}>
      {label}
    </button>
  );
  return (
    <>
      <div class={prose ? "text" : "text mono"}>
        <Marked text={isBrief ? `${text.slice(0, brief)}…` : text.slice(from, from + PAGE)} sought={sought} />
      </div>
      {isBrief && <div class="pager">{turn(`Show all ${number(text.length)} characters`, 0)}</div>}
      {page !== undefined && last > 0 && (
        <div class="pager">
          {turn("Previous", page - 1)}
          <span class="dim">
            Page {number(page + 1)} of {number(last + 1)}
          </span>
          {turn("Next", page + 1)}
          {turn("Last", last)}
          <button type="button" onClick={() => save(text)}>
            Save all
          </button>
        </div>
      )}
    </>
  );
}

function Leaf({ value, ...options }: { value: unknown; prose?: boolean; brief?: number }) {
  const text = useMemo(() => {
    const line = typeof value === "string" ? value || '""' : (JSON.stringify(value) ?? "");
    const isPairs = Array.isArray(value) && value.length > 1 && value.every((item) => Array.isArray(item));
    if (isPairs) return value.map((item) => JSON.stringify(item)).join("\n");
    return line.length < 70 ? line : asText(value);
  }, [value]);
  return <Text text={text} {...options} prose={options.prose && typeof value === "string"} />;
}

/** An object's own fields get a row each, so that long strings in them read as text. */
export function Value({ value, ...options }: { value: unknown; prose?: boolean; brief?: number }) {
  const [shown, images] = useMemo(() => {
    const images: string[] = [];
    return [withoutImages(value, images), images] as const;
  }, [value]);
  const fields = isFields(shown) ? Object.entries(shown) : [];
  return (
    <>
      {fields.length > 0 && fields.length <= MOST_FIELDS ? (
        <dl class="fields">
          {fields.map(([name, item]) => (
            <div key={name}>
              <dt>{clip(name, 200)}</dt>
              <dd>
                <Leaf value={item} brief={name === "headers" ? 200 : options.brief} />
              </dd>
            </div>
          ))}
        </dl>
      ) : (
        <Leaf value={shown} {...options} />
      )}
      {images.map((source, at) => (
        <img key={at} class="bitmap" src={source} alt={`Number ${at + 1} of this value, as recorded`} />
      ))}
    </>
  );
}
