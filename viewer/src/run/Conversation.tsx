import { useState } from "preact/hooks";
import { asText, clip, counted, isFields } from "../format";
import { Folded, Pane } from "../parts/Basics";
import { Value } from "../parts/Value";
import type { Message, Model } from "../types";

const [RECENT, MORE] = [3, 50];
const ROLES = ["system", "user", "assistant", "tool"];

function Bubble({ message, mark, brief }: { message: Message; mark?: "new" | "dropped"; brief: number }) {
  const { role, content, reasoning, attachments, name } = message;
  const calls = Array.isArray(message.tool_calls) ? message.tool_calls.filter(isFields) : [];
  return (
    <div class={`message ${ROLES.includes(role) ? role : ""} ${mark ?? ""}`}>
      <div class="who">
        <b>{clip(asText(role), 40)}</b>
        {name ? <span class="dim">{clip(asText(name), 80)}</span> : null}
        {message.is_error ? <span class="tag bad">error</span> : null}
        {mark && <span class={`tag ${mark === "new" ? "good" : "bad"}`}>{mark}</span>}
      </div>
      {reasoning ? (
        <div class="reasoning">
          <Value value={reasoning} prose brief={brief} />
        </div>
      ) : null}
      {content ? <Value value={content} prose={role !== "tool"} brief={brief} /> : null}
      {attachments ? <Value value={attachments} brief={300} /> : null}
      {calls.map((call, at) => (
        <div key={at} class="call hue-tool">
          <span class="kind">calls</span> <b class="mono">{clip(asText(call.name), 200)}</b>
          <Value value={call.arguments} brief={brief} />
        </div>
      ))}
    </div>
  );
}

/** As far as a stream had come. */
function soFar(reply: Message, share: number): Message {
  if (share >= 1) return reply;
  const [reasoning, content] = [asText(reply.reasoning), asText(reply.content)];
  const calls = (reply.tool_calls ?? []).map((call) => ({ ...call, arguments: JSON.stringify(call.arguments) }));
  let left = Math.floor(share * [reasoning, content, ...calls.map((call) => call.arguments)].join("").length);
  const take = (text: string) => {
    left -= text.length;
    return text.slice(0, Math.max(0, left + text.length));
  };
  const said = { reasoning: take(reasoning), content: take(content) };
  const begun = calls.map((call) => ({ ...call, arguments: take(call.arguments) })).filter((call) => call.arguments);
  return { role: reply.role, ...said, tool_calls: begun };
}

export function Reply({ model: { reply }, share }: { model: Model; share: number }) {
  if (!(reply.content || reply.reasoning || reply.tool_calls)) return null;
  return (
    <Pane title="What the model answered" aside={share < 1 && <span class="tag warn">streaming</span>}>
      <Bubble message={soFar(reply, share)} brief={6000} />
    </Pane>
  );
}

function changes({ base, added, dropped, tools_added, tools_removed, params_changed, messages }: Model): string {
  if (!base) return counted(messages.length, "message");
  const parts = [
    added.length && `${added.length} new`,
    dropped.length && `${dropped.length} dropped`,
    tools_added.length && `tools added or changed: ${tools_added.join(", ")}`,
    tools_removed.length && `tools removed: ${tools_removed.join(", ")}`,
    ...Object.entries(params_changed).map(([name, [was, now]]) => `${name} ${asText(was)} → ${asText(now)}`),
  ];
  return `${counted(messages.length, "message")}. Since step ${base}: ${parts.filter(Boolean).join(", ") || "nothing new"}`;
}

export function Conversation({ model }: { model: Model }) {
  const { messages, base, dropped, tools } = model;
  const [more, setMore] = useState(0);
  const added = new Set(model.added);
  const from = messages.length - RECENT - more;
  const firstNew = new Set([...model.added.slice(0, MORE), ...model.added.slice(-MORE)]);
  const isShown = (at: number) => at >= from || firstNew.has(at) || messages.length <= RECENT + 2;
  const hiddenFrom = (at: number) => {
    let end = at;
    while (!isShown(end)) end++;
    return end - at;
  };
  return (
    <Pane title="What the model saw" aside={<span class="dim">{clip(changes(model), 400)}</span>}>
      {tools.length > 0 && (
        <Folded
          title={`${counted(tools.length, "tool")} offered: ${tools.map((tool) => asText(tool.name)).join(", ")}`}
        >
          <Value value={tools} />
        </Folded>
      )}
      {messages.map((message, at) => {
        if (isShown(at)) {
          const isNew = added.has(at);
          return (
            <Bubble key={at} message={message} mark={base && isNew ? "new" : undefined} brief={isNew ? 1200 : 400} />
          );
        }
        return at === 0 || isShown(at - 1) ? (
          <button key={at} type="button" class="wide" onClick={() => setMore(Math.max(MORE, more * 4))}>
            {counted(hiddenFrom(at), "earlier message")}
          </button>
        ) : null;
      })}
      {dropped.length > 0 && (
        <Folded title={`${counted(dropped.length, "message")} that step ${base} saw and this one does not`}>
          {dropped.map((message, at) => (
            <Bubble key={at} message={message} mark="dropped" brief={400} />
          ))}
        </Folded>
      )}
    </Pane>
  );
}
