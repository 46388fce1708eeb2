/** What the extension and its panel say to each other. */
import type { Axis, FileLine, Outcome, RunQuestion, Target, Timeline, View } from "./protocol";

/** Why there is no view to show. */
export type Absence =
  | { reason: "hidden" | "busy" | "no model" | "no file" }
  | { reason: "interpreter" | "server"; problem: string };

export const QUESTIONS = [
  "floplens/remedies",
  "floplens/sweep",
  "floplens/varyRun",
  "floplens/plan",
] as const;

/** Of What if, about the model in view. */
export interface Question {
  label: string;
  method: (typeof QUESTIONS)[number];
  params: RunQuestion & { axis?: Axis; gpus?: number };
}

export interface Asked extends Question {
  /** Absent while it is awaited. */
  reply?: Outcome;
}

export type ToPanel =
  | { type: "asked"; asked: Asked[] }
  | { type: "timeline"; id: string; timeline: Timeline | null }
  | { type: "view"; view: View; targets: Target[] }
  | { type: "absent"; absence: Absence }
  | { type: "cursor"; place: FileLine }
  | { type: "select"; path: string; isFromLens?: boolean };

export const PANEL_COMMANDS = [
  "profile",
  "editScenario",
  "count",
  "toggle",
  "chooseInterpreter",
  "showLog",
  "openSample",
  "unpinBaseline",
  "dryRun",
  "changeDryRun",
  "showDryRunOutput",
  "clearDryRun",
  "calibrate",
] as const;

export type FromPanel =
  | { type: "ready" }
  | { type: "fault"; text: string }
  | { type: "ask"; question: Question }
  | { type: "timeline"; id: string; stretch: object }
  | { type: "copy"; text: string }
  | { type: "reveal"; place: FileLine }
  | { type: "show"; name: string }
  | { type: "command"; command: (typeof PANEL_COMMANDS)[number] }
  | { type: "set"; key: "target" | "precision" | "optimizer"; value: string }
  | { type: "set"; key: "train"; value: boolean };
