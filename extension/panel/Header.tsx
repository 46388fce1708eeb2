/** What stands above every tab: the model, its verdict, and what it was counted for. */
import type { Remark, Target, View } from "../src/protocol";
import { Link, Picker, PlaceLink } from "./controls";
import { run, send, useKept } from "./host";

const PRECISIONS = ["fp32", "tf32", "bf16", "fp16", "amp-bf16", "amp-fp16"];
const OPTIMIZERS: Record<string, string> = {
  adamw: "AdamW",
  adam: "Adam",
  sgd: "SGD",
  "sgd-momentum": "SGD, momentum",
  none: "No optimizer",
};
const VERDICT_CLASSES = {
  fits: "good",
  "fits so far": "doubtful",
  marginal: "doubtful",
  "does not fit": "bad",
};

interface Props {
  view: View;
  targets: Target[];
}

function ClassPickers({ view }: { view: View }) {
  return (
    <>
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
    </>
  );
}

/** One line, which unfolds into the pickers that write the settings. */
function Conditions({ view, targets }: Props) {
  const [isOpen, setOpen] = useKept("conditions", false);
  const { target, train, precision } = view;
  const known = target && !targets.some(({ name }) => name === target.name) ? [target, ...targets] : targets;
  const mode = view.run ? "Dry run" : train ? "Training" : "Inference";
  return (
    <details class="conditions" open={isOpen} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary title="Click to change it">
        {mode}
        {!view.run && train && <span class="if-wide"> with {OPTIMIZERS[view.optimizer]}</span>}
        {!view.run && precision && ` in ${precision}`} on {target?.label}
      </summary>
      <div class="pickers">
        <Picker
          label="Target"
          value={target?.name ?? ""}
          options={[["", "Default target"], ...known.map(({ name, label }) => [name, label] as const)]}
          onPick={(value) => send({ type: "set", key: "target", value })}
        />
        {view.run ? null : <ClassPickers view={view} />}
      </div>
    </details>
  );
}

function Title({ view }: { view: View }) {
  const names = [...new Set([...view.models.map(({ name }) => name), view.name])];
  return (
    <div class="title">
      {names.length > 1 ? (
        <Picker
          label={view.run ? "Stage" : "Model"}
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
        class={view.run ? "secondary" : "primary"}
        title={
          view.run ? "Leave the dry run, for each class's own figures" : "Run it for real and time each layer"
        }
        onClick={() => run(view.run ? "clearDryRun" : "profile")}
      >
        {view.run ? "Clear" : "Profile"}
      </button>
    </div>
  );
}

function Failure({ error, origins }: { error: Remark; origins: Remark[] }) {
  return (
    <div class="failure" role="alert">
      {[error, ...origins].map(({ message, place }, at) => (
        <p key={message} class={at ? "notes" : undefined}>
          {message} <PlaceLink place={place} />
        </p>
      ))}
    </div>
  );
}

/** The input, and on every tab whatever makes the figures less than certain. */
function Premises({ view, onNotes }: { view: View; onNotes(): void }) {
  const { scenario, assumptions, uncounted } = view;
  const flags = [
    uncounted.length && `${uncounted.length} not counted`,
    assumptions.length && `${assumptions.length} assumed`,
  ].filter(Boolean);
  return (
    <p class="input">
      {view.run ? (
        <Link title={`${view.run.command}\nClick to change it`} onClick={() => run("changeDryRun")}>
          {view.run.command}
        </Link>
      ) : (
        <>
          <span class="quiet if-wide">Input </span>
          <Link
            title={`${scenario.model}(${scenario.input})\nClick to change it`}
            onClick={() => run("editScenario")}
          >
            {scenario.shapes || scenario.input || "none"}
          </Link>
          <span class={scenario.origin === "guessed" ? "warning" : "quiet"}> ({scenario.label})</span>
        </>
      )}{" "}
      {flags.length > 0 && (
        <button type="button" class="flag warning" title="Show them in the summary" onClick={onNotes}>
          {flags.join(", ")}
        </button>
      )}
    </p>
  );
}

export function Header({ view, targets, onNotes }: Props & { onNotes(): void }) {
  const { fit, error } = view;
  const [verdict, sizes] = fit?.text.split(/: (?!.*: )/) ?? [];
  return (
    <header>
      <Title view={view} />
      {error && view.status === "error" && <Failure error={error} origins={view.origins} />}
      {fit && (
        <p class={`verdict ${VERDICT_CLASSES[fit.verdict]}`}>
          <b>{verdict}</b> <span class="unbroken">{sizes}</span>
        </p>
      )}
      <Premises view={view} onNotes={onNotes} />
      <Conditions view={view} targets={targets} />
    </header>
  );
}
