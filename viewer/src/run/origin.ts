// Finds the step that first brought a text into a run.
import { isFields } from "../format";
import type { Detail, Outline } from "../types";
import type { Unpacker } from "../unpack";
import { tokensOf } from "./values";

export interface Origin {
  n: number;
  where: string;
}

function holds(value: unknown, sought: string): boolean {
  if (value === null || value === undefined) return false;
  return tokensOf(typeof value === "string" ? value : JSON.stringify(value, null, 1)).includes(sought);
}

/** The values under these names, at any depth. A name may have a prefix, as `child.stdout` has. */
function under(names: string[], value: unknown): unknown[] {
  if (Array.isArray(value)) return value.flatMap((item) => under(names, item));
  if (!isFields(value)) return [];
  return Object.entries(value).flatMap(([name, item]) =>
    names.includes(name.split(".").at(-1) ?? "") ? [item] : under(names, item),
  );
}

const textsIn = (value: unknown): unknown[] =>
  typeof value === "string" ? [value] : value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : [];

/** What was asked and answered, without what only describes that: sizes, counts, statuses, headers and ports. */
function contentOf(kind: string, request: unknown, response: unknown): [unknown[], unknown[]] {
  const { extra: _, headers: __, ...asked } = isFields(request) ? request : {};
  if ("method" in asked) {
    const path = String(asked.url ?? asked.path).replace(/^\w+:\/\/[^/]*/, "");
    return [[path, asked.query, asked.body], isFields(response) ? [response.body] : [response]];
  }
  if (kind === "file") return [[asked.path, asked.to], textsIn(response)];
  if (kind === "process") return [[asked.argv ?? asked], under(["stdout", "stderr"], response)];
  if (kind === "socket") return [[asked.send], [response]];
  if (kind !== "db" || "adapter" in asked) return [[asked], [response]];
  const rows = under(["rows", "reply"], response).map((found) => [found, under(["rows"], found)] as const);
  return [[asked.sql, asked.parameters, asked.commands], rows.map(([found, inner]) => (inner.length ? inner : found))];
}

/** What went out as a step began, and what came in as it ended. */
function sides(kind: string, { model, tool, other }: Detail): Record<string, unknown[]>[] {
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
  const [request, answer] = contentOf(kind, other?.request, other?.response);
  return [
    { request },
    { answer, output: kind === "file" || kind === "process" ? textsIn(other?.sent) : [other?.sent] },
  ];
}

export function originOf(text: string, outline: Outline, steps: Unpacker): Origin | undefined {
  const sought = tokensOf(text);
  let best: (Origin & { time: number }) | undefined;
  for (const row of outline.steps.slice(0, sought ? steps.length : 0)) {
    if (best && row.start > best.time) break;
    const detail = steps.detail(row.n);
    const [out = {}, back = {}] = sides(row.kind, detail);
    // A derived step's result is known only from a later prompt, so whatever ran before that comes first.
    const next = row.derived ? outline.steps.find((each) => each.n > row.n && each.kind === "model") : undefined;
    const end = next ? next.start : row.start + (row.kind === "input" ? 0 : (row.seconds ?? 0));
    for (const [time, parts] of [
      [row.start, out],
      [end, { ...back, error: [detail.problem?.replace(/^status \d+$/, "")] }],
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
