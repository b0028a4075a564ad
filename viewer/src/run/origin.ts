// Finds the step that first brought a text into a run.
import { isFields } from "../format";
import type { Detail, Outline } from "../types";
import type { Unpacker } from "../unpack";

export interface Origin {
  n: number;
  where: string;
}

/** Without the quotes, escapes and spaces that a value gains and loses as it is passed on. */
const bare = (text: string) =>
  text
    .replace(/\\+u([0-9a-f]{4})/gi, (_, code) => String.fromCharCode(Number.parseInt(code, 16)))
    .replace(/\\+[nrt]|[\s"'\\]+/g, "");

function holds(value: unknown, sought: string): boolean {
  if (value === null || value === undefined) return false;
  return bare(typeof value === "string" ? value : JSON.stringify(value)).includes(sought);
}

/** What went out as a step began, and what came in as it ended. */
function sides({ model, tool, other }: Detail): Record<string, unknown[]>[] {
  if (model) {
    const said = (messages: typeof model.messages) =>
      messages.flatMap((each) => [
        each.content,
        each.reasoning,
        each.attachments,
        each.tool_calls?.map((call) => [call.name, call.arguments]),
      ]);
    const added = model.added.flatMap((at) => model.messages[at] ?? []);
    const tools = model.base && !model.tools_added.length ? [] : model.tools;
    return [{ prompt: [...said(added), tools] }, { reply: said([model.reply]) }];
  }
  if (tool) return [{ arguments: [tool.arguments] }, { result: [tool.result] }];
  const content = (value: unknown) => (isFields(value) ? { ...value, headers: null } : value);
  return [{ request: [content(other?.request)] }, { answer: [content(other?.response)], output: [other?.sent] }];
}

export function originOf(text: string, outline: Outline, steps: Unpacker): Origin | undefined {
  const sought = bare(text);
  let best: (Origin & { time: number }) | undefined;
  for (const row of outline.steps.slice(0, sought ? steps.length : 0)) {
    if (best && row.start > best.time) break;
    const detail = steps.detail(row.n);
    const [out = {}, back = {}] = sides(detail);
    // A derived step's result is known only from a later prompt, so whatever ran before that comes first.
    const next = row.derived ? outline.steps.find((each) => each.n > row.n && each.kind === "model") : undefined;
    const end = next ? next.start : row.start + (row.kind === "input" ? 0 : (row.seconds ?? 0));
    for (const [time, parts] of [
      [row.start, out],
      [end, { ...back, error: [detail.problem] }],
    ] as const) {
      if (best && best.time <= time) continue;
      const where = Object.entries<readonly unknown[]>(parts).find(([, values]) =>
        values.some((value) => holds(value, sought)),
      )?.[0];
      if (where) best = { n: row.n, where, time };
    }
  }
  return best;
}
