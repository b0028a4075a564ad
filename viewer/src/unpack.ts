// Reads what `dejarun._viewer.packing` writes.
import type { Detail, Message, Model, Raw } from "./types";

interface Sequence {
  base: number | null;
  parts: (number | [number, number])[];
}
type Pooled = "messages" | "tools" | "dropped";
type Packed = Omit<Detail, "model"> & {
  model?: Omit<Model, Pooled> & Record<Pooled, Sequence>;
  raw: Raw | null;
  pieces?: Sequence;
};
export interface Pack {
  pool: unknown[];
  steps: Packed[];
}

export class Unpacker {
  private known = new Map<string, number[]>();

  constructor(private pack: Pack) {}

  get length() {
    return this.pack.steps.length;
  }

  detail(n: number): Detail {
    const { model, ...rest } = this.step(n);
    if (!model) return rest;
    const messages = this.items<Message>("messages", n);
    return { ...rest, model: { ...model, messages, tools: this.items("tools", n), dropped: this.items("dropped", n) } };
  }

  raw(n: number): Raw | null {
    const { raw, pieces } = this.step(n);
    return pieces ? { ...raw, request_body: this.items("pieces", n).join("}") } : raw;
  }

  private step(n: number): Packed {
    const step = this.pack.steps[n - 1];
    if (!step) throw new Error(`This run has no step ${n}.`);
    return step;
  }

  private items<T>(field: Pooled | "pieces", n: number): T[] {
    const chain: Sequence[] = [];
    let numbers: number[] | undefined;
    for (let at: number | null = n; at !== null && !numbers; ) {
      numbers = this.known.get(`${field} ${at}`);
      const sequence: Sequence | undefined = field === "pieces" ? this.step(at).pieces : this.step(at).model?.[field];
      if (sequence && !numbers) chain.push(sequence);
      at = sequence?.base ?? null;
    }
    let found = numbers ?? [];
    for (const { parts } of chain.reverse()) {
      const base = found;
      found = ([] as number[]).concat(...parts.map((part) => (typeof part === "number" ? part : base.slice(...part))));
    }
    if (this.known.size > 1000) this.known.clear();
    this.known.set(`${field} ${n}`, found);
    return found.map((number) => this.pack.pool[number] as T);
  }
}
