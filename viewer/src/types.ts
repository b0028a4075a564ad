// What `dejarun._viewer` sends. Times are seconds since the run's first step.

export type Fields = Record<string, unknown>;

export interface Row {
  n: number;
  kind: string;
  title: string;
  brief: string;
  lane: number;
  inside: number | null;
  origin: string;
  start: number;
  seconds: number | null;
  /** Where it overlapped calls of other lanes: its place among them by finishing, from 1, and their number. */
  finished: [number, number] | null;
  retry_of: number | null;
  derived: boolean;
  ran: true | null;
  hosted: boolean;
  problem: string | null;
  tokens: [number, number] | null;
  usd: number | null;
}

export interface Fold {
  first: number;
  last: number;
  text: string;
}

export interface Outline {
  id: string;
  name: string;
  command: string;
  started: string;
  parent: string | null;
  parent_key?: string | null;
  /** Those that made a fork. */
  flags: string;
  commands?: { needs_program: boolean; last_model_call: number; answer_files: (string | null)[] } | null;
  labels: Record<string, string>;
  imported: boolean;
  complete: boolean;
  failed: boolean;
  ending: string;
  divergence: string | null;
  seconds: number;
  lanes: Record<string, string>;
  opens: number | null;
  folds: Fold[];
  steps: Row[];
}

export interface Effect {
  n: number | null;
  text: string;
  state: "done" | "failed" | "undone" | "replayed" | "unknown";
  why: string;
  result: string;
  through: Effect[];
}

export interface Summary {
  asked: { n: number; text: string }[];
  answer: { n: number; text: string } | null;
  effects: Effect[];
  bookkeeping: Effect[];
  bookkeeping_title: string;
  remark: string;
  models: string[];
  gaps: string[];
  output: string;
  recorded_by: string | null;
  commit: string | null;
  digest: string;
  signer: string | null;
  signed: string | null;
  tampered: boolean;
}

export interface Message {
  role: string;
  content: unknown;
  name?: unknown;
  reasoning?: unknown;
  is_error?: unknown;
  tool_calls?: { name: string; arguments: unknown }[];
  attachments?: unknown;
}

export interface Model {
  provider: string;
  requested: string | null;
  snapshot: string | null;
  params: Fields;
  messages: Message[];
  tools: Fields[];
  reply: Message;
  usage: Record<string, number | null>;
  finish_reason: string | null;
  chunks: [time: number, share: number][];
  base: number | null;
  added: number[];
  dropped: Message[];
  tools_added: string[];
  tools_removed: string[];
  params_changed: Record<string, [unknown, unknown]>;
}

export interface Frame {
  site: string;
  function: string;
  own: boolean;
  source: Detail["source"];
}

export interface Detail {
  n: number;
  problem: string | null;
  warning: string | null;
  scrubbed: boolean;
  partial: boolean;
  site: string | null;
  source: { first: number; line: number; lines: string[]; changed: boolean } | null;
  traceback: Frame[];
  model?: Model;
  tool?: { arguments: unknown; result: unknown; asked_by: number | null };
  other?: { request: unknown; sent: unknown; response: unknown };
}

export interface Raw {
  stored?: unknown;
  request_head?: string;
  request_body?: unknown;
  response_head?: string;
  response_body?: unknown;
}

export interface Change {
  a: number | null;
  b: number | null;
  message: string;
  writes: boolean;
}

export interface PairRow {
  a: number | null;
  b: number | null;
  mark: "first" | "change" | "wording" | "other" | "same";
  /** Places in the comparison's `changes`. */
  changes: number[];
  /** For a step that stands alone: the other run's step, in another row, that it was judged against. */
  elsewhere: number | null;
}

export interface Comparison {
  level: string;
  same: boolean | null;
  changes: Change[];
  cause: string[];
  notes: string[];
  rows: PairRow[];
}

export interface StoredRun {
  id: string;
  path: string | null;
  started: string;
  name: string;
  labels: Record<string, string>;
  failed: boolean;
  running: boolean;
  pinned: boolean;
  outcome: string;
  marks: string[];
  flags: string[];
  seconds: number;
  steps: number;
  models: string[];
  tools: string[];
  tokens: { input: number; output: number };
  usd: number | null;
}

export interface Runs {
  store: string;
  total: number;
  rows: StoredRun[];
  unreadable: string[];
  models: string[];
  tools: string[];
}

export interface SuiteTape {
  tape: string;
  verdict: string;
  trials: number;
  passed: number;
  step: number | null;
  message: string | null;
  key: string;
  new_key: string | null;
  comparison: { a: string; b: string; level: string } | null;
}

export interface CandidateTable {
  headings: string[];
  /** Each cell is a list of lines. */
  rows: string[][][];
}

export interface Verdicts {
  counts: Record<string, number>;
  tapes: SuiteTape[];
  groups: { message: string; verdict: string; tapes: string[]; example: { message: string; open: string } }[];
}

export interface Suite extends Verdicts {
  id: string;
  finished: string;
  level: string;
  check: string | null;
  changes: string[];
  notes: string[];
  exit_code: number;
  not_run: number;
  outcome: string;
  headline: string;
  conclusions: string[];
  candidates: (Verdicts & { model: string })[];
  table: CandidateTable | null;
}
