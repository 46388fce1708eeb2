/** The one status item: background work, problems, and the switch between inference and training. */
import {
  commands,
  Disposable,
  MarkdownString,
  StatusBarAlignment,
  ThemeColor,
  window,
  workspace,
} from "vscode";
import type { ActiveModel } from "./activeModel";
import { activeCode, isPython, mentionsTorch, onDidChangeActiveCode } from "./documents";
import type { Servers } from "./servers";
import { readSetting } from "./settings";

const LINKS = {
  Panel: "floplens.showPanel",
  Interpreter: "floplens.chooseInterpreter",
  Log: "floplens.showLog",
  Restart: "floplens.restart",
  Hide: "floplens.toggle",
};

function tooltip(...paragraphs: (string | null | undefined)[]): MarkdownString {
  const text = new MarkdownString();
  for (const paragraph of paragraphs) if (paragraph) text.appendText(paragraph).appendMarkdown("\n\n");
  text.appendMarkdown(
    Object.entries(LINKS)
      .map(([title, command]) => `[${title}](command:${command})`)
      .join(" · "),
  );
  text.isTrusted = { enabledCommands: Object.values(LINKS) };
  return text;
}

export function createStatusItem(servers: Servers, model: ActiveModel): Disposable {
  const item = window.createStatusBarItem("status", StatusBarAlignment.Right, 50);
  item.name = "FlopLens";

  const update = () => {
    const document = (activeCode() ?? window.activeTextEditor)?.document;
    // With no text editor active, such as in the walkthrough, the item is about the panel's model.
    const isRelevant = document ? isPython(document) && (model.view || mentionsTorch(document)) : model.view;
    const server = servers.existing(model.uri);
    const { busy, message, problem, calibrating } = server?.status ?? {};
    void commands.executeCommand("setContext", "floplens.isCalibrating", Boolean(calibrating));
    if (!isRelevant) return item.hide();
    item.backgroundColor = undefined;
    if (!readSetting("enabled", model.scope)) {
      item.text = "$(eye-closed) FlopLens: hidden";
      item.tooltip = "Click to show the figures again";
      item.command = "floplens.toggle";
    } else if (problem) {
      item.text = "$(warning) FlopLens";
      item.backgroundColor = new ThemeColor("statusBarItem.warningBackground");
      item.tooltip = tooltip(problem);
      item.command = server?.interpreter?.problem ? "floplens.chooseInterpreter" : "floplens.showLog";
    } else if (calibrating) {
      item.text = `$(loading~spin) FlopLens: calibrating ${calibrating}`;
      item.tooltip = tooltip("A short benchmark. Times appear when it ends.", "Click to cancel it.");
      item.command = "floplens.cancelCalibration";
    } else {
      const [mode, other] = model.isTraining ? ["training", "inference"] : ["inference", "training"];
      const interpreter =
        server?.interpreter && `${server.interpreter.path} (${server.interpreter.versions})`;
      item.text = `${busy ? "$(loading~spin)" : "$(pulse)"} FlopLens: ${mode}`;
      item.tooltip = tooltip(message, `Click to switch to ${other}.`, interpreter);
      item.command = "floplens.toggleTraining";
    }
    item.show();
  };

  update();
  return Disposable.from(
    item,
    servers.onDidChangeStatus(update),
    model.onDidChange(update),
    onDidChangeActiveCode(update),
    workspace.onDidChangeConfiguration((event) => event.affectsConfiguration("floplens") && update()),
  );
}
