import { useEffect, useRef } from "preact/hooks";
import { exported, type RunData, useLoaded } from "../data";
import { clip, hue, inert, isFields } from "../format";
import { Folded, Origin, Pane, Waiting } from "../parts/Basics";
import { Sought, Text, Value } from "../parts/Value";
import type { Detail, Outline, Row } from "../types";
import { About, Commands, ModelFacts, SourceLines } from "./About";
import { Conversation, Reply } from "./Conversation";
import { Crash } from "./Crash";
import type { Layout } from "./layout";
import { usePlayback } from "./playback";
import type { Trace } from "./Tracing";

interface Props {
  run: string;
  data: RunData;
  outline: Outline;
  layout: Layout;
  n: number;
  trace?: Trace;
  /** While the run plays: what to call when this step has been seen. */
  played?: () => void;
}

const filled = (value: unknown) =>
  isFields(value)
    ? Object.fromEntries(
        Object.entries(value).filter(
          ([, item]) => !["null", "{}", '""'].includes(typeof item === "string" && item ? "" : JSON.stringify(item)),
        ),
      )
    : value;

function Content({ row, detail: { model, tool, other, problem }, share }: { row: Row; detail: Detail; share: number }) {
  if (model) {
    return (
      <>
        <Reply model={model} share={share} />
        <Conversation model={model} />
      </>
    );
  }
  const parts = tool
    ? { Arguments: tool.arguments, Result: problem && tool.result === null ? undefined : tool.result }
    : {
        [row.kind === "note" ? "Note" : "Request"]: filled(other?.request),
        Sent: other?.sent ?? undefined,
        Answer: other?.response ?? undefined,
      };
  return (
    <>
      {Object.entries(parts).map(([title, value]) =>
        value === undefined ? null : (
          <Pane key={title} title={title}>
            <Value value={value} />
          </Pane>
        ),
      )}
    </>
  );
}

function RawBytes({ data, n }: { data: RunData; n: number }) {
  const loading = useLoaded(() => data.raw(n), `${n}`);
  const raw = loading.value;
  if (!raw) return <Waiting on={loading} />;
  if ("stored" in raw) return <Value value={raw.stored} />;
  const parts = [raw.request_head, raw.request_body, raw.response_head, raw.response_body];
  return (
    <div class="raw">
      {parts.map((part, at) =>
        part ? <Text key={at} text={typeof part === "string" ? part : JSON.stringify(part)} /> : null,
      )}
    </div>
  );
}

function Notices({ outline, row, detail }: { outline: Outline; row: Row; detail: Detail }) {
  const isTheEnd = outline.failed && row.n === outline.opens;
  const cut = detail.partial && !detail.model?.finish_reason;
  const notices = [
    ["bad", detail.problem],
    ["bad mono", isTheEnd && outline.divergence],
    [
      "bad",
      isTheEnd &&
        !outline.divergence &&
        !(detail.problem && outline.ending.includes(detail.problem)) &&
        `After this step, the run failed: ${outline.ending}`,
    ],
    ["warn", detail.warning],
    ["warn", cut && "The answer was not read to its end."],
    ["warn", detail.scrubbed && "Text was removed from this step by dejarun scrub."],
    ["", row.hosted && "The provider ran this tool, during the model step before it."],
    [
      "",
      row.derived &&
        !row.hosted &&
        "This call is known from the conversation alone. The result is what the model was told.",
    ],
    ["", row.ran === null && "It is not known to have run: the code may have declined it."],
  ] as const;
  return (
    <>
      {notices.map(([style, text], at) =>
        text ? (
          <p key={at} class={`notice ${style}`}>
            {clip(text, 4000)}
          </p>
        ) : null,
      )}
    </>
  );
}

export function Step({ run, data, outline, layout, n, trace, played }: Props) {
  const loading = useLoaded(() => data.detail(n), `${n}`, 30);
  const detail = loading.value;
  const share = usePlayback(loading.stale ? undefined : detail, played);
  const article = useRef<HTMLElement>(null);
  useEffect(() => {
    article.current?.parentElement?.scrollTo(0, 0);
    article.current?.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  }, [detail, trace]);
  const row = outline.steps[(detail?.n ?? 0) - 1];
  if (!detail || !row) return <Waiting on={loading} />;
  const traced = trace?.n === row.n ? trace : undefined;
  return (
    <article key={row.n} ref={article} class="step" aria-busy={loading.stale}>
      <h2 class={hue(row.kind)}>
        <span class="dim">Step {row.n}</span> <span class="kind">{clip(row.kind, 12)}</span> {clip(row.title, 300)}{" "}
        {outline.parent && <Origin row={row} />}
      </h2>
      <div class="content" data-traceable>
        {traced && (
          <p class="notice found" role="status">
            “{clip(traced.text, 80)}” {inert(traced.note)}
          </p>
        )}
        <Notices outline={outline} row={row} detail={detail} />
        <Crash frames={detail.traceback} />
        <Sought.Provider value={traced?.text ?? ""}>
          <Content row={row} detail={detail} share={share} />
        </Sought.Provider>
        <SourceLines detail={detail} />
        {!row.derived && !exported?.withheld && (
          <Folded title="Raw bytes">
            <RawBytes data={data} n={row.n} />
          </Folded>
        )}
      </div>
      <div class="beside">
        {detail.model && <ModelFacts model={detail.model} row={row} outline={outline} />}
        <About run={run} outline={outline} layout={layout} row={row} detail={detail} />
        {!exported?.withheld && <Commands outline={outline} row={row} />}
      </div>
    </article>
  );
}
