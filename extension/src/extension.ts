/** Puts the extension's parts together. Every figure comes from the server; this side finds Python and shows them. */
import { commands, type ExtensionContext, window, workspace } from "vscode";
import { ActiveModel } from "./activeModel";
import { registerCommands } from "./commands";
import { createMarks } from "./marks";
import { Panel } from "./panel";
import { PythonExtension } from "./pythonExtension";
import { Servers } from "./servers";
import { createStatusItem } from "./statusItem";

let servers: Servers | undefined;

export function activate(context: ExtensionContext): void {
  const log = window.createOutputChannel("FlopLens", { log: true });
  const host = { log, bundled: context.asAbsolutePath("bundled"), python: new PythonExtension(log) };
  servers = new Servers(host);
  const model = new ActiveModel(servers, log);
  const panel = new Panel(context.extensionUri, servers, model, log);
  context.subscriptions.push(
    log,
    host.python,
    model,
    panel,
    createStatusItem(servers, model),
    createMarks(servers),
    ...registerCommands({ context, host, servers, model, panel }),
    model.onDidChange(() => commands.executeCommand("setContext", "floplens.hasModel", model.view !== null)),
    workspace.onDidChangeConfiguration((event) => event.affectsConfiguration("floplens") && model.refresh()),
  );
}

/** VS Code waits for this, and not for the subscriptions, so the servers get to end their workers. */
export async function deactivate(): Promise<void> {
  await servers?.dispose();
}
