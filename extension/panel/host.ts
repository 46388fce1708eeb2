/** The panel's link to VS Code: messages out, and choices that outlive the page. */
import { useState } from "preact/hooks";
import type { FromPanel, PANEL_COMMANDS, ToPanel } from "../src/messages";
import type { FileLine, ModelRef, Stretch, Timeline } from "../src/protocol";

declare function acquireVsCodeApi(): {
  postMessage(message: FromPanel): void;
  getState(): Record<string, unknown> | undefined;
  setState(state: Record<string, unknown>): void;
};

const vscode = acquireVsCodeApi();

export function send(message: FromPanel): void {
  vscode.postMessage(message);
}

export function run(command: (typeof PANEL_COMMANDS)[number]): void {
  send({ type: "command", command });
}

/** Of the model in view. */
export function timeline(stretch: Omit<Stretch, keyof ModelRef>): Promise<Timeline | null> {
  const id = crypto.randomUUID();
  return new Promise((resolve) => {
    window.addEventListener("message", function listen({ data }: MessageEvent<ToPanel>) {
      if (data.type !== "timeline" || data.id !== id) return;
      window.removeEventListener("message", listen);
      resolve(data.timeline);
    });
    send({ type: "timeline", id, stretch });
  });
}

export function reveal(place: FileLine | null | undefined): void {
  if (place) send({ type: "reveal", place });
}

/** Like `useState`, but the value survives the panel's being hidden. */
export function useKept<T>(key: string, initial: T): [T, (value: T) => void] {
  const [value, setValue] = useState(() => (vscode.getState()?.[key] ?? initial) as T);
  return [
    value,
    (next) => {
      vscode.setState({ ...vscode.getState(), [key]: next });
      setValue(next);
    },
  ];
}
