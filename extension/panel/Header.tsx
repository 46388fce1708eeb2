/** The model's name, totals, input and verdict, and the pickers that write the settings. */
import type { Target, View } from "../src/protocol";
import { Growth, Link, Picker, PlaceLink } from "./controls";
import { run, send } from "./host";
import { Remarks } from "./Remarks";
import { count, duration, quantity, size } from "./units";

const PRECISIONS = ["fp32", "tf32", "bf16", "fp16", "amp-bf16", "amp-fp16"];
const OPTIMIZERS = {
  adamw: "AdamW",
  adam: "Adam",
  sgd: "SGD",
  "sgd-momentum": "SGD, momentum",
  none: "No optimizer",
};
const VERDICT_CLASSES = { fits: "good", marginal: "warning", "does not fit": "error" };

function Totals({ view: { total, memory, target, measurement, uncounted, baseline } }: { view: View }) {
  const least = uncounted.length ? "at least " : "";
  const growth = baseline?.growth;
  const figures = [
    [count(total.params), "params", growth?.params],
    [least + quantity(total.flops, "FLOPs"), "", growth?.flops],
    [least + quantity(total.macs, "MACs"), "", growth?.macs],
    memory && [size(memory.peak_bytes), "peak", growth?.peak],
    target &&
      total.forecast_s !== null && [
        `${least}~${duration(total.forecast_s)}`,
        `on ${target.label}`,
        growth?.time,
      ],
    measurement &&
      total.measured_s !== null && [duration(total.measured_s), `measured on ${measurement.device}`],
  ];
  return (
    <ul class="totals" aria-label="Totals">
      {figures.map(
        (figure) =>
          figure && (
            <li key={figure.join()}>
              <b>{figure[0]}</b> {figure[1]} <Growth text={figure[2]} since={baseline?.label} />
            </li>
          ),
      )}
    </ul>
  );
}

function Pickers({ view, targets }: { view: View; targets: Target[] }) {
  const { target } = view;
  const known = target && !targets.some(({ name }) => name === target.name) ? [target, ...targets] : targets;
  return (
    <div class="pickers">
      <Picker
        label="Target"
        value={target?.name ?? ""}
        options={[["", "Default target"], ...known.map(({ name, label }) => [name, label] as const)]}
        onPick={(value) => send({ type: "set", key: "target", value })}
      />
      <Picker
        label="Precision"
        value={view.precision ?? ""}
        options={[["", "As written"], ...PRECISIONS.map((name) => [name, name] as const)]}
        onPick={(value) => send({ type: "set", key: "precision", value })}
      />
      <Picker
        label="Mode"
        value={view.train ? "training" : "inference"}
        options={[
          ["inference", "Inference"],
          ["training", "Training"],
        ]}
        onPick={(mode) => send({ type: "set", key: "train", value: mode === "training" })}
      />
      {view.train && (
        <Picker
          label="Optimizer"
          value={view.optimizer}
          options={Object.entries(OPTIMIZERS)}
          onPick={(value) => send({ type: "set", key: "optimizer", value })}
        />
      )}
    </div>
  );
}

function Measurement({ view: { measurement } }: { view: View }) {
  if (!measurement) return null;
  const { stale, final, runs, spread_s } = measurement;
  const state = stale ? "Measured before the last change" : final ? "Measured" : "Measuring";
  return (
    <p
      class={`measurement ${stale ? "warning" : "quiet"}`}
    >{`${state}: median of ${runs} ${runs === 1 ? "run" : "runs"}, spread ${duration(spread_s)}`}</p>
  );
}

export function Header({ view, targets }: { view: View; targets: Target[] }) {
  const { scenario, fit, error } = view;
  const names = [...new Set([...view.models.map(({ name }) => name), view.name])];
  return (
    <header>
      <div class="title">
        {names.length > 1 ? (
          <Picker
            label="Model"
            value={view.name}
            options={names.map((name) => [name, name] as const)}
            onPick={(name) => send({ type: "show", name })}
          />
        ) : (
          <h1>{view.name}</h1>
        )}
        {view.stale && (
          <span class="badge" title="These are the figures of the last version that ran">
            stale
          </span>
        )}
        <button
          type="button"
          class="primary"
          title="Run the model for real and time each layer"
          onClick={() => run("profile")}
        >
          Profile
        </button>
      </div>
      <p class="input">
        <span class="quiet">Input </span>
        <Link
          title={`${scenario.model}(${scenario.input})\nClick to change it`}
          onClick={() => run("editScenario")}
        >
          {scenario.shapes || scenario.input || "none"}
        </Link>
        <span class={scenario.origin === "guessed" ? "warning" : "quiet"}> ({scenario.origin})</span>
        {scenario.sources.map(({ message, place }) => (
          <span key={`${place?.uri}${place?.line}`} title={message}>
            {" "}
            <PlaceLink place={place} />
          </span>
        ))}
      </p>
      {scenario.preparation.length > 0 && <p class="input quiet">Then {scenario.preparation.join("; ")}</p>}
      {error && (
        <p class="failure" role="alert">
          {error.message} <PlaceLink place={error.place} />
        </p>
      )}
      {(view.status === "ok" || view.stale) && <Totals view={view} />}
      {fit && <p class={`verdict ${VERDICT_CLASSES[fit.verdict]}`}>{fit.text}</p>}
      <Measurement view={view} />
      <Pickers view={view} targets={targets} />
      <Remarks view={view} />
    </header>
  );
}
