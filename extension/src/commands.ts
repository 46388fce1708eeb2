/** The commands of the lenses, the palette, the menus and the panel. */
import { commands, type Disposable, type ExtensionContext, Uri, window, workspace } from "vscode";
import type { ActiveModel } from "./activeModel";
import { activeCode } from "./documents";
import { DryRuns, showOutput } from "./dryRun";
import { exportModel } from "./export";
import { report } from "./failures";
import type { FolderServer, Host } from "./folderServer";
import { chooseInterpreter } from "./interpreterPicker";
import { fileOf } from "./notebooks";
import type { Panel } from "./panel";
import { withoutLinks } from "./plainText";
import { withProgress } from "./progress";
import type { ModelRef } from "./protocol";
import { editScenario } from "./scenarioPicker";
import type { Servers } from "./servers";
import { readSetting, writeSetting } from "./settings";

/** A lens passes its model, a menu passes a Uri, and the palette passes nothing. */
type Argument = (ModelRef & { path?: string }) | Uri | undefined;

interface Parts {
  context: ExtensionContext;
  host: Host;
  servers: Servers;
  model: ActiveModel;
  panel: Panel;
}

export function registerCommands({ context, host, servers, model, panel }: Parts): Disposable[] {
  function refOf(argument: Argument): ModelRef | undefined {
    if (argument && !(argument instanceof Uri))
      return { uri: argument.uri, name: argument.name ?? undefined };
    const code = activeCode();
    const uri = argument?.toString();
    if (code && (!uri || uri === code.document.uri.toString()))
      return { uri: code.document.uri.toString(), line: code.line };
    if (uri) return { uri };
    // The walkthrough takes the editor's place.
    return model.view ? { uri: model.view.uri, name: model.view.name } : undefined;
  }

  const onModel =
    (action: (server: FolderServer, ref: ModelRef) => Promise<unknown>) => async (argument: Argument) => {
      const ref = refOf(argument);
      if (!ref) throw new Error("Open a Python file with a model first.");
      const uri = Uri.parse(ref.uri);
      if (!readSetting("enabled", servers.scopeOf(uri)))
        await writeSetting("enabled", true, servers.scopeOf(uri));
      const server = servers.serve(uri);
      if (await server.demand()) await action(server, ref);
    };
  const count = onModel((server, ref) => server.request("floplens/count", ref));
  const pin = (pinned: boolean) =>
    onModel(async (server, { uri }) => {
      const reply = await server.request("floplens/pin", { uri, pinned });
      if (reply?.error) throw new Error(reply.error);
    });

  const dryRuns = new DryRuns(servers, context.workspaceState);
  const dryRun = (asksAgain: boolean) =>
    onModel(async (server, ref) => {
      // The panel names one of its stages, in whichever of the run's files is open.
      const uri = (ref.name && model.view?.run?.script) || fileOf(ref.uri);
      if (await dryRuns.run(server, uri, asksAgain))
        await Promise.all([model.show({ uri: ref.uri }), panel.reveal()]);
    });

  /** So that a double click profiles once. */
  const profiling = new Set<string>();

  const handlers: Record<string, (argument: Argument) => unknown> = {
    count,
    profile: onModel(async (server, ref) => {
      const [view] = await Promise.all([model.show(ref), panel.reveal()]);
      const name = ref.name ?? (view?.run ? undefined : view?.name);
      const key = `${fileOf(ref.uri)} ${name}`;
      if (profiling.has(key)) return;
      profiling.add(key);
      const outcome = await withProgress(servers, ref.uri, `Profiling ${name ?? "the model"}`, (token) =>
        server.request("floplens/measure", { ...ref, name }, token),
      ).finally(() => profiling.delete(key));
      if (outcome?.error) throw new Error(`Profile failed: ${outcome.error}`);
    }),
    dryRun: dryRun(false),
    changeDryRun: dryRun(true),
    showDryRunOutput: onModel(showOutput),
    clearDryRun: onModel((server) => server.request("floplens/clearRun", {})),
    showGraphBreaks: onModel(async (server, ref) => {
      const found = await withProgress(servers, ref.uri, "Graph breaks", (token) =>
        server.request("floplens/graphBreaks", ref, token),
      );
      if (found?.first) await model.reveal(found.first);
      if (found?.error) throw new Error(found.error);
      if (found?.verdict) void window.showInformationMessage(withoutLinks(found.verdict));
    }),
    clearGraphBreaks: onModel((server) => server.request("floplens/clearGraphBreaks", {})),
    calibrate: onModel(async (server, { uri }) => {
      const reply = await server.request("floplens/calibrate", { uri });
      if (reply?.error) throw new Error(reply.error);
    }),
    cancelCalibration: () => servers.existing(model.uri)?.request("floplens/cancelCalibration", {}),
    editScenario: onModel(async (server, ref) => {
      const name = ref.name ?? (await model.show(ref))?.name;
      if (!name) throw new Error("FlopLens has counted no model in this file.");
      void model.show({ ...ref, name });
      await editScenario(server, ref.uri, name);
    }),
    export: onModel(async (server, ref) => {
      const shown = model.view?.uri === fileOf(ref.uri) ? model.view : null;
      const name = ref.name ?? (shown ?? (await model.show(ref)))?.name;
      await exportModel(server, { ...ref, name });
    }),
    pinBaseline: pin(true),
    unpinBaseline: pin(false),
    async showPanel(argument) {
      if (!argument || argument instanceof Uri) return panel.reveal();
      await Promise.all([
        model.show({ uri: argument.uri, name: argument.name ?? undefined }),
        panel.reveal(),
      ]);
      if (typeof argument.path === "string") panel.select(argument.path);
    },
    toggleTraining: () => writeSetting("train", !model.isTraining, model.scope),
    toggle: () => writeSetting("enabled", !readSetting("enabled", model.scope), model.scope),
    chooseInterpreter: (folder) =>
      chooseInterpreter(servers.serve(folder instanceof Uri ? folder : model.uri), host),
    restart: () => servers.restart(),
    showLog: () => host.log.show(),
    async openSample() {
      // A copy, so that edits do not change the installed extension.
      const copy = Uri.joinPath(Uri.file(context.globalStorageUri.fsPath), "transformer.py");
      const original = Uri.joinPath(context.extensionUri, "samples", "transformer.py");
      await workspace.fs.stat(copy).then(undefined, () => workspace.fs.copy(original, copy));
      await window.showTextDocument(copy, { preview: false });
      await count(copy);
    },
  };

  return Object.entries(handlers).map(([name, handler]) =>
    commands.registerCommand(`floplens.${name}`, async (argument: Argument) => {
      try {
        await handler(argument);
      } catch (error) {
        void report(error, host.log);
      }
    }),
  );
}
