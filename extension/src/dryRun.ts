/** Dry-runs a script, with a command that is asked for once and then remembered. */
import path from "node:path";
import { type Memento, Uri, window, workspace } from "vscode";
import type { FolderServer } from "./folderServer";
import { launchesIn } from "./launchJson";
import { withoutIcons, withoutLinks } from "./plainText";
import { withProgress } from "./progress";
import type { DryRunOutcome, Launch } from "./protocol";
import type { Servers } from "./servers";

const FETCH = "Fetch";
const PROMPT = "The script with its arguments, or a launch line such as torchrun --nproc-per-node 8 train.py";

const keyOf = (uri: string) => `dryRun ${Uri.parse(uri).toString()}`;

export class DryRuns {
  private readonly running = new Set<string>();

  constructor(
    private readonly servers: Servers,
    private readonly memory: Memento,
  ) {}

  /** Whether it ran to a result. */
  async run(server: FolderServer, uri: string, asksAgain: boolean): Promise<boolean> {
    if (this.running.has(uri) && !asksAgain) return false;
    const last = this.memory.get<Launch>(keyOf(uri));
    const launch = last && !asksAgain ? last : await this.ask(server, uri, last);
    if (!launch) return false;
    await this.memory.update(keyOf(uri), launch);
    let outcome = await this.withProgress(server, uri, launch, false);
    if (outcome?.missing_repository) {
      const offer = `Fetch the config and tokenizer of ${outcome.missing_repository}? Its weights are not downloaded.`;
      if ((await window.showInformationMessage(withoutLinks(offer), FETCH)) === FETCH)
        outcome = await this.withProgress(server, uri, launch, true);
    }
    if (outcome?.error) throw new Error(`The dry run could not start: ${outcome.error}`);
    return outcome !== undefined;
  }

  private async ask(
    server: FolderServer,
    uri: string,
    last: Launch | undefined,
  ): Promise<Launch | undefined> {
    const [plain, ...found] = (await server.request("floplens/launches", { uri })) ?? [];
    if (!plain) throw new Error("FlopLens is switched off for this file.");
    const script = Uri.parse(uri);
    const folder = workspace.getWorkspaceFolder(script)?.uri.fsPath ?? plain.cwd;
    const configurations = workspace.getConfiguration("launch", script).get<unknown[]>("configurations", []);
    const offers = [...launchesIn(configurations, script.fsPath, folder), ...found];
    const title = `Dry run of ${path.basename(script.fsPath)}`;
    let start = last ?? plain;
    if (offers.length) {
      const items = [
        { label: "$(edit) Type the command…", description: withoutIcons(start.command), launch: undefined },
        ...offers.map((launch) => ({
          label: withoutIcons(launch.command),
          detail: withoutIcons(launch.origin),
          launch,
        })),
      ];
      const picked = await window.showQuickPick(items, { title, matchOnDetail: true });
      if (!picked) return undefined;
      start = picked.launch ?? start;
    }
    const value = `${start.command} `;
    const command = await window.showInputBox({
      title,
      prompt: withoutLinks(`${PROMPT}. It runs in ${path.basename(start.cwd)}.`),
      value,
      valueSelection: [value.length, value.length],
    });
    return command?.trim() ? { command: command.trim(), cwd: start.cwd } : undefined;
  }

  private async withProgress(
    server: FolderServer,
    uri: string,
    launch: Launch,
    fetch: boolean,
  ): Promise<DryRunOutcome | undefined> {
    this.running.add(uri);
    try {
      return await withProgress(this.servers, uri, "Dry run", (token) =>
        server.request("floplens/run", { uri, ...launch, fetch }, token),
      );
    } finally {
      this.running.delete(uri);
    }
  }
}

export async function showOutput(server: FolderServer): Promise<void> {
  const printed = await server.request("floplens/runOutput", {});
  const content = `Times that the script takes itself are those of the dry run, and say nothing of the GPU.\n\n${printed || "It printed nothing."}`;
  await window.showTextDocument(await workspace.openTextDocument({ content, language: "log" }));
}
