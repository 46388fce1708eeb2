// scripts/write_protocol.py writes this file from floplens/protocol/editor.py. Lines count from 0.

export type Verdict = "fits" | "fits so far" | "marginal" | "does not fit";

export type Axis = "batch" | "length" | "resolution";

export type Origin = "given" | "found" | "guessed";

export type Phase = "forward" | "backward" | "optimizer";

export type ChangeStatus = "added" | "removed" | "changed";

export type Yardstick = "flops" | "forecast_s" | "measured_s";

export interface FileLine {
  uri: string;
  line: number;
  /** Of a notebook, counted from 1. */
  cell?: number;
}

export interface Cost {
  params: number;
  trainable_params: number;
  macs: number;
  flops: number;
  madds: number;
  bytes_read: number;
  bytes_written: number;
  dmas: number;
  output_bytes: number;
  forecast_s: number | null;
  measured_s: number | null;
}

/** The layers of the same structure whose figures one entry sums. */
export interface Folded {
  siblings: number;
  members: number;
}

export interface Layer {
  path: string;
  name: string;
  description: string;
  /** An index into the view's layers, which are listed depth first; -1 for the root. */
  parent: number;
  calls: number;
  cost: Cost;
  shape: string;
  place: FileLine | null;
  /** n on the first of n identical siblings, 0 on the rest of them, otherwise 1. */
  repeat: number;
  /** Only in a model that is too large to send whole. */
  folded?: Folded;
  /** In the baseline; null if it is new, and absent if there is no baseline. */
  earlier_flops?: number | null;
}

export interface LineCosts {
  place: FileLine;
  text: string;
  calls: number;
  cost: Cost;
  /** The cost without that of the user's lines beneath it. */
  own: Cost;
}

export interface LineShare {
  line: number;
  /** Of its model's cost, from 0 to 1. */
  share: number;
  is_costliest: boolean;
}

export interface Moment {
  row: number;
  bytes: number;
  phase: Phase;
  place: FileLine | null;
}

export interface Memory {
  peak_bytes: number;
  weights_bytes: number;
  inputs_bytes: number;
  gradients_bytes: number;
  optimizer_bytes: number;
  cache_bytes: number;
  activations_bytes: number;
  temporaries_bytes: number;
  place: FileLine | null;
  timeline: Moment[];
}

export interface Target {
  name: string;
  label: string;
}

export interface TargetLimits extends Target {
  /** Each second, at the model's main precision. */
  peak_flops: number;
  bandwidth: number;
  memory_bytes: number;
  /** Until it is, no cost has a forecast, and all other times are provisional. */
  is_calibrated: boolean;
}

export interface Remark {
  message: string;
  place: FileLine | null;
}

export interface Scenario {
  model: string;
  input: string;
  origin: Origin;
}

export interface ShownScenario extends Scenario {
  /** Its origin, with the sizes that are ours. */
  label: string;
  shapes: string;
  /** What is done to the model before its call, and the precision that the code asks for. */
  preparation: string[];
  /** The lines of the author's code from which its values come. */
  sources: Remark[];
}

/** `params` and `flops` are what the `times` layers that it stands for have gained together. */
export interface Change {
  status: ChangeStatus;
  label: string;
  description: string;
  times: number;
  params: number;
  flops: number;
  place: FileLine | null;
}

/** Such as "+3.1%"; empty where nothing has changed. */
export interface Growth {
  params: string;
  flops: string;
  macs: string;
  peak: string;
  time: string;
}

export interface Baseline {
  label: string;
  /** Why the two cannot be compared. */
  obstacle: string | null;
  growth: Growth;
  changes: Change[];
}

export interface ModelName {
  name: string;
  line: number;
}

/** Of the forecast time. */
export interface Sureness {
  brief: string;
  text: string;
}

export interface Fit {
  verdict: Verdict;
  text: string;
  /** What the verdict adds to the peak. */
  details: string;
  largest_batch: number | null;
}

export interface Measurement {
  device: string;
  runs: number;
  spread_s: number;
  stale: boolean;
  final: boolean;
  notes: string[];
}

export interface Fact {
  name: string;
  text: string;
}

/** The dry run of which a view is one stage. */
export interface ShownRun {
  /** Its URI. */
  script: string;
  command: string;
  /** Of this stage, in samples or tokens a second. */
  rate: string;
  facts: Fact[];
  /** Of the peak, or of the line that would run out of memory. */
  place: FileLine | null;
  /** Why it may need more memory. */
  doubts: Remark[];
  /** Those of the script that have a whole number. */
  arguments: string[];
}

export interface View {
  uri: string;
  name: string;
  models: ModelName[];
  stale: boolean;
  status: "ok" | "error";
  error: Remark | null;
  /** Where the tensors and the layer of the error come from. */
  origins: Remark[];
  scenario: ShownScenario;
  train: boolean;
  precision: string | null;
  optimizer: string;
  target: TargetLimits | null;
  total: Cost;
  /** What the hints and bars in the editor are shares of. */
  yardstick: Yardstick;
  uncounted: string[];
  assumptions: Remark[];
  advice: Remark[];
  baseline: Baseline | null;
  pinned: boolean;
  layers: Layer[];
  lines: LineCosts[];
  memory: Memory | null;
  fit: Fit | null;
  sureness: Sureness | null;
  measurement: Measurement | null;
  run: ShownRun | null;
}

/** The named model, else the one at the line, else the file's main one. */
export interface ModelRef {
  uri: string;
  name?: string;
  line?: number;
}

export interface ClassRef {
  uri: string;
  name: string;
}

export interface Choice {
  label: string;
  detail: string;
  model: string;
  input: string | null;
}

/** Whole lines, to put at `line`. */
export interface Comment {
  uri: string;
  line: number;
  /** How many lines they take the place of. */
  replaces: number;
  text: string;
}

export interface Variant {
  name: string;
  command: string;
}

export interface Scenarios {
  current: Scenario | null;
  choices: Choice[];
  variants: Variant[];
  comment: Comment;
}

/** A half that is left out stays as it is. With neither, the choice is forgotten. */
export interface NewScenario extends ClassRef {
  model?: string;
  input?: string;
  /** By its name, in the place of both. */
  variant?: string;
}

/** The model traced with one thing changed. Its figures are null if it failed. */
export interface Trial {
  label: string;
  /** The size along a sweep's axis. */
  value: number | null;
  peak_bytes: number | null;
  saved_bytes: number | null;
  forecast_s: number | null;
  verdict: Verdict | null;
  error: string | null;
}

export interface Outcome {
  error: string | null;
}

export interface Remedies extends Outcome {
  remedies: Trial[];
}

export interface SweepAlong extends ModelRef {
  axis: Axis;
}

export interface Sweep extends Outcome {
  points: Trial[];
}

export interface PlanFor extends ModelRef {
  /** In all. Without it, the fewest that will do. */
  gpus?: number;
}

export interface Plan {
  label: string;
  fits: boolean;
  rate: string;
  details: string;
}

export interface Plans extends Outcome {
  verdict: string;
  plans: Plan[];
  assumptions: string[];
  code: string;
}

export interface Stretch extends ModelRef {
  start_s?: number;
  end_s?: number;
}

export interface Span {
  start_s: number;
  end_s: number;
  name: string;
  /** How many shorter operators it also stands for. */
  others: number;
  layer: string;
  phase: Phase;
  place: FileLine | null;
}

export interface Lane {
  name: string;
  is_transfer: boolean;
  spans: Span[];
}

export interface Timeline {
  total_s: number;
  /** Whose lanes come first, if there are others'. */
  rank: number | null;
  lanes: Lane[];
}

export interface ExportTo extends ModelRef {
  path: string;
}

export interface Launch {
  command: string;
  cwd: string;
}

export interface OfferedLaunch extends Launch {
  /** Where the project has it; empty for the script with no arguments. */
  origin: string;
}

export interface DryRun extends Launch {
  uri: string;
  fetch?: boolean;
}

export interface DryRunOutcome extends Outcome {
  /** The Hugging Face model whose config it needs, which `fetch` would download. */
  missing_repository: string;
}

/** The largest value of that argument, or the run under `torch.compile`, or else on every GPU. */
export interface RunQuestion {
  argument?: string;
  compiled?: boolean;
}

export interface GraphBreaks extends Outcome {
  /** Empty if it was cancelled. */
  verdict: string;
  first: FileLine | null;
}

export interface Pin {
  uri: string;
  pinned: boolean;
}

export interface Progress {
  uri: string;
  message: string;
  fraction: number | null;
}

export interface Status {
  busy: boolean;
  message: string;
  problem: string | null;
  /** The device, as torch names it. */
  calibrating?: string | null;
}

export interface Requests {
  "floplens/view": [ModelRef, View | null];
  "floplens/shares": [ModelRef, LineShare[]];
  "floplens/measure": [ModelRef, Outcome];
  "floplens/count": [ModelRef, null];
  "floplens/scenarios": [ClassRef, Scenarios | null];
  "floplens/setScenario": [NewScenario, Outcome];
  "floplens/remedies": [ModelRef, Remedies];
  "floplens/sweep": [SweepAlong, Sweep];
  "floplens/plan": [PlanFor, Plans];
  "floplens/timeline": [Stretch, Timeline | null];
  "floplens/export": [ExportTo, Outcome];
  "floplens/pin": [Pin, Outcome];
  "floplens/launches": [ModelRef, OfferedLaunch[]];
  "floplens/run": [DryRun, DryRunOutcome];
  "floplens/varyRun": [RunQuestion, Sweep];
  "floplens/runOutput": [object, string];
  "floplens/clearRun": [object, null];
  "floplens/graphBreaks": [ModelRef, GraphBreaks];
  "floplens/clearGraphBreaks": [object, null];
  "floplens/calibrate": [ModelRef, Outcome];
  "floplens/cancelCalibration": [object, null];
  "floplens/targets": [object, Target[]];
}
