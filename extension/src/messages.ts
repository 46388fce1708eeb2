/** What the extension and its panel say to each other. */
import type { Axis, FileLine, Target, Trial, View } from "./protocol";

/** Why there is no view to show. */
export type Absence =
  | { reason: "hidden" | "busy" | "no model" | "no file" }
  | { reason: "interpreter" | "server"; problem: string };

/** Of a dry run: the largest value of that argument, or without one, the run on every GPU. */
export type Question = "remedies" | Axis | { argument?: string };

export interface Answer {
  trials: Trial[];
  error: string | null;
}

export type ToPanel =
  | { type: "answer"; id: string; answer: Answer }
  | { type: "view"; view: View; targets: Target[] }
  | { type: "absent"; absence: Absence }
  | { type: "cursor"; place: FileLine }
  | { type: "select"; path: string };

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
] as const;

export type FromPanel =
  | { type: "ready" }
  | { type: "ask"; id: string; question: Question }
  | { type: "reveal"; place: FileLine }
  | { type: "show"; name: string }
  | { type: "command"; command: (typeof PANEL_COMMANDS)[number] }
  | { type: "set"; key: "target" | "precision" | "optimizer"; value: string }
  | { type: "set"; key: "train"; value: boolean };
