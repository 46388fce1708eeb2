/** Questions that take further traces: what each remedy would save, and how the cost grows along an axis. */
import { dot, line } from "@observablehq/plot";
import { useCallback, useRef, useState } from "preact/hooks";
import type { Answer, Question } from "../src/messages";
import type { Axis, Trial, View } from "../src/protocol";
import { Chart } from "./Chart";
import { ask } from "./host";
import { memoryScale } from "./MemoryChart";
import { duration, size } from "./units";

const AXES = { batch: "Batch", length: "Length", resolution: "Resolution" };

/** What an answer depends on. When it changes, the answer is dropped. */
export function premises({
  uri,
  name,
  scenario,
  train,
  precision,
  optimizer,
  target,
  total,
  memory,
  run,
}: View): string {
  return JSON.stringify([
    uri,
    name,
    scenario,
    train,
    precision,
    optimizer,
    target?.name,
    total.flops,
    memory?.peak_bytes,
    run?.command,
  ]);
}

function Sweep({ axis, trials, target }: { axis: Axis; trials: Trial[]; target: View["target"] }) {
  const points = trials.filter(({ error }) => !error);
  const frame = {
    marginLeft: 58,
    marginTop: 22,
    marginBottom: 34,
    marginRight: 14,
    x: { label: AXES[axis], ticks: 5 },
  };
  const curve = (y: keyof Trial, colour: string) => [
    line(points, { x: "value", y, stroke: colour }),
    dot(points, { x: "value", y, fill: colour }),
  ];
  const memory = useCallback(() => {
    const { y, limit } = memoryScale(Math.max(...points.map(({ peak_bytes }) => peak_bytes ?? 0)), target);
    return {
      ...frame,
      y: { ...y, label: "Peak memory" },
      marks: [...limit, ...curve("peak_bytes", "var(--vscode-charts-blue)")],
    };
  }, [trials]);
  const time = useCallback(() => {
    const tickFormat = (seconds: number) => duration(seconds).replace(/\.0+ /, " ");
    const y = { label: `Forecast on ${target?.label}`, zero: true, grid: true, ticks: 4, tickFormat };
    return { ...frame, y, marks: curve("forecast_s", "var(--vscode-charts-green)") };
  }, [trials]);
  if (!points.length) return null;
  return (
    <>
      <div class="sweep">
        <Chart label={`Peak memory against ${axis}`} options={memory} />
      </div>
      <div class="sweep">
        <Chart label={`Forecast time against ${axis}`} options={time} />
      </div>
    </>
  );
}

function Trials({ trials, withSavings }: { trials: Trial[]; withSavings: boolean }) {
  if (!trials.length) return <p class="empty">There is nothing more to try for this model.</p>;
  const saving = (bytes: number) =>
    bytes ? `${bytes > 0 ? "saves" : "adds"} ${size(Math.abs(bytes))}` : "no change";
  return (
    <table class="trials">
      <thead class="quiet">
        <tr>
          <th scope="col">Change</th>
          <th scope="col">Peak</th>
          <th scope="col">Time</th>
        </tr>
      </thead>
      <tbody>
        {trials.map(({ label, peak_bytes, saved_bytes, forecast_s, verdict, error }) => (
          <tr key={label}>
            <th scope="row">{label}</th>
            {peak_bytes === null ? (
              <td colSpan={2} class="quiet">
                {error}
              </td>
            ) : (
              <>
                <td>
                  <div>{size(peak_bytes)}</div>
                  {withSavings && <div class="quiet">{saving(saved_bytes ?? 0)}</div>}
                </td>
                <td>
                  <div>~{duration(forecast_s ?? 0)}</div>
                  {(withSavings || verdict !== "fits") && (
                    <div class={verdict === "fits" ? "quiet" : "warning"}>{verdict}</div>
                  )}
                </td>
              </>
            )}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export function WhatIf({ view }: { view: View }) {
  const [{ question, answer }, setState] = useState<{ question?: Question; answer?: Answer }>({});
  const latest = useRef<Promise<Answer> | null>(null);

  async function pose(next: Question) {
    setState({ question: next });
    const asked = ask(next);
    latest.current = asked;
    const reply = await asked;
    if (latest.current === asked) setState({ question: next, answer: reply });
  }

  const button = (asks: Question, text: string) => (
    <button
      key={text}
      type="button"
      class="secondary"
      aria-pressed={JSON.stringify(asks) === JSON.stringify(question)}
      onClick={() => pose(asks)}
    >
      {text}
    </button>
  );

  function result() {
    const each = view.run ? "takes several dry runs" : "traces the model again";
    if (!question) return <p class="empty">Each answer {each}, with one thing changed.</p>;
    if (!answer) return <p class="empty">{view.run ? "Running…" : "Tracing…"}</p>;
    if (answer.error)
      return (
        <p class="empty" role="alert">
          {answer.error}
        </p>
      );
    return (
      <>
        {typeof question === "string" && question !== "remedies" && (
          <Sweep axis={question} trials={answer.trials} target={view.target} />
        )}
        <Trials trials={answer.trials} withSavings={question === "remedies"} />
      </>
    );
  }

  if (view.run)
    return (
      <>
        <div class="toolbar questions">
          {button({}, "On every GPU")}
          {view.run.arguments.map((argument) => button({ argument }, `Largest ${argument}`))}
        </div>
        {result()}
      </>
    );
  return (
    <>
      <div class="toolbar questions">{button("remedies", "What would save memory?")}</div>
      <div class="toolbar questions">
        <span class="quiet">Sweep</span>
        {Object.entries(AXES).map(([axis, text]) => button(axis as Axis, text))}
      </div>
      {result()}
    </>
  );
}
