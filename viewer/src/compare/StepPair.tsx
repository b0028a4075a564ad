import { diffArrays } from "diff";
import { useMemo, useState } from "preact/hooks";
import { asText, counted, isFields } from "../format";
import { Pane } from "../parts/Basics";
import type { Detail, Message } from "../types";
import { WordDiff } from "./WordDiff";

const MOST_MESSAGES = 20;

/** Without ids, which differ in every run. */
function spelled({ role, content, reasoning, tool_calls, attachments }: Message): string {
  const calls = (tool_calls ?? []).map((call) => `${call.name}(${asText(call.arguments)})`);
  return [`${role}:`, reasoning, content, attachments, ...calls].filter(Boolean).map(asText).join("\n");
}

function parts(detail?: Detail): Record<string, string> {
  const { model, tool, other, problem } = detail ?? {};
  const content = (value: unknown) => (isFields(value) ? { ...value, headers: undefined, extra: undefined } : value);
  const found = {
    Error: problem,
    Reply: model && spelled(model.reply),
    "Model and parameters": model && { model: model.snapshot ?? model.requested, ...model.params },
    "Tools offered": model?.tools.length ? model.tools : null,
    Arguments: tool?.arguments,
    Result: tool?.result,
    Request: content(other?.request),
    Sent: other?.sent,
    Answer: content(other?.response),
  };
  return Object.fromEntries(Object.entries(found).map(([name, value]) => [name, value === null ? "" : asText(value)]));
}

function changedMessages(a: Message[], b: Message[]): [string, string][] {
  const [was, now] = [a.map(spelled), b.map(spelled)];
  const whole = [
    { value: was, removed: true, added: false },
    { value: now, added: true, removed: false },
  ];
  const changes = diffArrays(was, now, { timeout: 500 }) ?? whole;
  return changes.flatMap(({ value, added, removed }, at): [string, string][] => {
    if (added) return changes[at - 1]?.removed ? [] : value.map((text) => ["", text]);
    const next = changes[at + 1]?.added ? (changes[at + 1]?.value ?? []) : [];
    const length = removed ? Math.max(value.length, next.length) : 0;
    return Array.from({ length }, (_, place) => [value[place] ?? "", next[place] ?? ""]);
  });
}

function Prompts({ a, b }: { a: Message[]; b: Message[] }) {
  const changed = useMemo(() => changedMessages(a, b), [a, b]);
  const [most, setMost] = useState(MOST_MESSAGES);
  return (
    <Pane
      title="Prompt"
      aside={
        <span class="dim">
          {changed.length ? `differs in ${counted(changed.length, "message")}` : "the same in both"}
        </span>
      }
    >
      {changed.slice(0, most).map(([was, now], at) => (
        <WordDiff key={at} a={was} b={now} />
      ))}
      {changed.length > most && (
        <button type="button" class="wide" onClick={() => setMost(changed.length)}>
          {counted(changed.length - most, "more message")}
        </button>
      )}
    </Pane>
  );
}

export function StepPair({ a, b }: { a?: Detail; b?: Detail }) {
  const [was, now] = useMemo(() => [parts(a), parts(b)], [a, b]);
  return (
    <>
      {Object.entries(was).map(([title, text]) => {
        const other = now[title] ?? "";
        const isSame = text === other;
        if ((isSame && /^(Model|Tools)/.test(title)) || !(text || other)) return null;
        return (
          <Pane key={title} title={title} aside={isSame && <span class="dim">the same in both</span>}>
            <WordDiff a={text} b={other} />
          </Pane>
        );
      })}
      {a?.model && b?.model && <Prompts a={a.model.messages} b={b.model.messages} />}
    </>
  );
}
