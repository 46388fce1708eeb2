/** Questions that take further traces: remedies, sweeps along an axis, and plans for several GPUs. */
import { dot, line } from "@observablehq/plot";
import { useCallback } from "preact/hooks";
import type { Asked, Question } from "../src/messages";
import type { Axis, Plans as Planning, Remedies, Sweep as Swept, Trial, View } from "../src/protocol";
import { Picture } from "./Chart";
import { send, useKept } from "./host";
import { memoryScale } from "./MemoryChart";
import { Plans } from "./Plans";
import { duration, size } from "./units";

const AXES = { batch: "Batch", length: "Length", resolution: "Resolution" };

function Sweep({ axis, trials, target }: { axis: Axis; trials: Trial[]; target: View["target"] }) {
  const points = trials.filter(({ error }) => !error);
  const frame = {
    marginLeft: 58,
    marginTop: 22,
    marginBottom: 34,
    marginRight: 14,
    x: { label: AXES[axis], ticks: 3 },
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
        <Picture label={`Peak memory against ${axis}`} options={memory} />
      </div>
      <div class="sweep">
        <Picture label={`Forecast time against ${axis}`} options={time} />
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
              <td colSpan={2} class="quiet" title={error ?? ""}>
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

function Answer({ asked: { method, params, reply }, view }: { asked: Asked; view: View }) {
  if (!reply) return <p class="empty">{view.run ? "Running…" : "Tracing…"}</p>;
  if (reply.error)
    return (
      <p class="empty" role="alert">
        {reply.error.charAt(0).toUpperCase() + reply.error.slice(1)}
      </p>
    );
  if (method === "floplens/plan") return <Plans {...(reply as Planning)} />;
  if (method === "floplens/remedies") return <Trials trials={(reply as Remedies).remedies} withSavings />;
  const { points } = reply as Swept;
  return (
    <>
      {params.axis && <Sweep axis={params.axis} trials={points} target={view.target} />}
      <Trials trials={points} withSavings={!!params.compiled} />
    </>
  );
}

export function WhatIf({ view, asked }: { view: View; asked: Asked[] }) {
  const [gpus, setGpus] = useKept("gpus", "8");
  const button = (label: string, method: Question["method"], params: Question["params"], text = label) => (
    <button
      key={text}
      type="button"
      class="secondary"
      onClick={() => send({ type: "ask", question: { label, method, params } })}
    >
      {text}
    </button>
  );
  const each = view.run ? "follows the script" : "traces the model";
  return (
    <>
      {view.run ? (
        <div class="toolbar questions">
          {button("On every GPU", "floplens/varyRun", {})}
          {button("With torch.compile", "floplens/varyRun", { compiled: true })}
          {view.run.arguments.map((argument) =>
            button(`Largest ${argument}`, "floplens/varyRun", { argument }),
          )}
        </div>
      ) : (
        <>
          <div class="toolbar questions">
            {button("What would save memory or time?", "floplens/remedies", {})}
          </div>
          <div class="toolbar questions">
            <span class="quiet">Sweep</span>
            {Object.entries(AXES).map(([axis, text]) =>
              button(`Sweep of the ${axis}`, "floplens/sweep", { axis: axis as Axis }, text),
            )}
          </div>
          <div class="toolbar questions">
            <label class="quiet">
              GPUs
              <input
                type="number"
                min={1}
                value={gpus}
                onInput={(event) => setGpus(event.currentTarget.value)}
              />
            </label>
            {button(`Plan for ${Number(gpus)} GPUs`, "floplens/plan", { gpus: Number(gpus) }, "Plan")}
            {button("How few GPUs will do?", "floplens/plan", {}, "How few will do?")}
          </div>
        </>
      )}
      {asked.map((one) => (
        <section key={one.label} class="answer" aria-label={one.label}>
          <h2>{one.label}</h2>
          <Answer asked={one} view={view} />
        </section>
      ))}
      {!asked.length && <p class="empty">Each answer {each} again, with one thing changed.</p>}
    </>
  );
}
