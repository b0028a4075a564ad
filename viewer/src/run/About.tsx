// The panes beside a step's content.
import { asText, clip, duration, inert, money, number, ordinal, percent } from "../format";
import { stepLink } from "../navigation";
import { Command, Facts, Pane } from "../parts/Basics";
import type { Detail, Model, Outline, Row } from "../types";
import { type Layout, laneName } from "./layout";

interface Props {
  run: string;
  outline: Outline;
  layout: Layout;
  row: Row;
  detail: Detail;
}

export function About({ run, outline, layout, row, detail }: Props) {
  const to = (numbers: (number | null | undefined)[]) => {
    const steps = numbers.filter((n) => n).slice(0, 30);
    const links = steps.map((n) => (
      <a key={n} class="step-link" href={stepLink(run, n)}>
        step {n}
      </a>
    ));
    return links.length ? links : null;
  };
  const numbers = (test: (other: Row) => boolean) => outline.steps.filter(test).map((other) => other.n);
  const attempt = row.retry_of ?? row.n;
  const attempts = numbers((other) => other.n !== row.n && (other.retry_of ?? other.n) === attempt);
  const [place, among] = (layout.isTimed && row.finished) || [];
  const firstChunk = detail.model?.chunks[0]?.[0];
  const isTimed = layout.isTimed && !row.derived;
  return (
    <Pane title="This step">
      <Facts
        facts={[
          ["Began", isTimed && `${row.start ? duration(row.start) : "0 ms"} into the run`],
          ["Took", isTimed && (row.seconds === null ? "it never ended" : duration(row.seconds))],
          ["First byte", isTimed && firstChunk !== undefined && `after ${duration(firstChunk - row.start)}`],
          ["Finished", place && `${ordinal(place)} of ${among} that overlapped`],
          ["Lane", laneName(outline.lanes, row.lane)],
          ["Asked by", to([detail.tool?.asked_by])],
          ["Inside", to([row.inside])],
          ["Contains", to(numbers((other) => other.inside === row.n))],
          ["Other tries", to(attempts)],
        ]}
      />
    </Pane>
  );
}

function Tokens({ usage, most }: { usage: Model["usage"]; most: number }) {
  const [input, output] = [usage.input_tokens ?? 0, usage.output_tokens ?? 0];
  const more = Object.entries(usage).filter(
    ([name, count]) => typeof count === "number" && !/^(in|out)put_tokens/.test(name),
  );
  return (
    <>
      {number(input)} in, {number(output)} out
      {more.map(([name, count]) =>
        clip(`, ${number(count ?? 0)} ${name.replace("_tokens", "").replaceAll("_", " ")}`, 60),
      )}
      <div class="meter" title="Against the run's largest call">
        <span class="hue-input" style={{ width: percent(input / most) }} />
        <span class="hue-model" style={{ width: percent(output / most) }} />
      </div>
    </>
  );
}

export function ModelFacts({ model, row, outline }: { model: Model; row: Row; outline: Outline }) {
  const most = outline.steps.reduce((most, { tokens }) => Math.max(most, tokens ? tokens[0] + tokens[1] : 0), 1);
  return (
    <Pane title="Model">
      <Facts
        facts={[
          ["Answered by", model.snapshot],
          ["Asked for", model.requested !== model.snapshot && model.requested],
          ["Provider", model.provider],
          ["Stopped for", model.finish_reason],
          ["Tokens", row.tokens && <Tokens usage={model.usage} most={most} />],
          ["Cost", row.usd !== null && money(row.usd)],
          ...Object.entries(model.params).map(([name, value]): [string, string] => [name, asText(value)]),
        ]}
      />
    </Pane>
  );
}

export function Lines({ source }: { source: NonNullable<Detail["source"]> }) {
  const indent = Math.min(...source.lines.filter((text) => text.trim()).map((text) => text.search(/\S/)));
  return (
    <>
      {source.changed && <p class="notice warn">This file has changed since the run. These are today's lines.</p>}
      <div class="source mono">
        {source.lines.map((text, at) => (
          <div key={at} aria-current={source.first + at === source.line}>
            <span class="dim">{source.first + at}</span>
            <span>{inert(text.slice(indent))}</span>
          </div>
        ))}
      </div>
    </>
  );
}

export function SourceLines({ detail: { site, source } }: { detail: Detail }) {
  if (!site) return null;
  return (
    <Pane title="Source" aside={<span class="dim mono">{clip(site, 200)}</span>}>
      {source ? (
        <Lines source={source} />
      ) : (
        <p class="dim">The file that ran is not here: a tape holds only its digest.</p>
      )}
    </Pane>
  );
}

export function Commands({ outline: { name, commands }, row }: { outline: Outline; row: Row }) {
  if (!commands) return null;
  const command = (flags: string) =>
    `dejarun replay ${name} ${flags}${commands.needs_program ? " -- python agent.py" : ""}`;
  const answer = commands.answer_files[row.n - 1];
  return (
    <Pane title="Go on from here">
      <Command title="Stop here in a debugger" text={command(`--break ${row.n}`)} />
      {row.n <= commands.last_model_call && (
        <Command title="Fork: let the model go live" text={command(`--from ${row.n}`)} />
      )}
      {answer && (
        <Command title={`Edit: answer with ${answer}`} text={command(`--set ${row.n}=@${answer} --allow model`)} />
      )}
    </Pane>
  );
}
