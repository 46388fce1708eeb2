/** The side panel's page. It draws what the extension sends and holds no figures of its own. */
import { render } from "preact";
import { useErrorBoundary, useLayoutEffect, useState } from "preact/hooks";
import type { Absence, Asked, PANEL_COMMANDS, ToPanel } from "../src/messages";
import { run, send } from "./host";
import { Model, type Pointer } from "./Model";

type Button = [label: string, command: (typeof PANEL_COMMANDS)[number]];

function offerFor(absence: Absence): [text: string, ...buttons: Button[]] {
  switch (absence.reason) {
    case "hidden":
      return ["FlopLens's figures are hidden.", ["Show the Figures", "toggle"]];
    case "busy":
      return ["Counting…"];
    case "no file":
      return [
        "Open a Python file with an nn.Module to see what it costs.",
        ["Open the Sample Model", "openSample"],
      ];
    case "no model":
      return [
        "No model has been counted in this file. For a script, a dry run says whether it fits, and how long a step takes.",
        ["Dry-Run This Script", "dryRun"],
        ["Count This File", "count"],
      ];
    case "interpreter":
      return [absence.problem, ["Choose Interpreter", "chooseInterpreter"]];
    case "server":
      return [absence.problem, ["Show Log", "showLog"]];
  }
}

function Absent({ absence }: { absence: Absence }) {
  const [text, ...buttons] = offerFor(absence);
  return (
    <div class="absent">
      <p>{text}</p>
      {buttons.map(([label, command]) => (
        <button key={command} type="button" class="primary" onClick={() => run(command)}>
          {label}
        </button>
      ))}
    </div>
  );
}

function Page() {
  const [state, setState] = useState<Extract<ToPanel, { type: "view" | "absent" }>>();
  const [pointer, setPointer] = useState<Pointer>();
  const [asked, setAsked] = useState<Asked[]>([]);
  const [fault, forgetFault] = useErrorBoundary((error) =>
    send({ type: "fault", text: String(error?.stack) }),
  );
  useLayoutEffect(() => forgetFault(), [state]);
  useLayoutEffect(() => {
    window.addEventListener("message", ({ data }: MessageEvent<ToPanel>) => {
      if (data.type === "view" || data.type === "absent") setState(data);
      if (data.type === "cursor" || data.type === "select") setPointer(data);
      if (data.type === "asked") setAsked(data.asked);
    });
    send({ type: "ready" });
  }, []);
  if (fault) return <Absent absence={{ reason: "server", problem: "These figures could not be drawn." }} />;
  if (state?.type === "absent") return <Absent absence={state.absence} />;
  return state ? (
    <Model view={state.view} targets={state.targets} asked={asked} pointer={pointer} onPoint={setPointer} />
  ) : null;
}

render(<Page />, document.body.appendChild(document.createElement("main")));
