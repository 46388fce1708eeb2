/** Lets the user choose another interpreter for a folder. */
import { commands, type QuickPickItem, window } from "vscode";
import type { FolderServer, Host } from "./folderServer";
import { expand, usualPlaces } from "./interpreter";
import { withoutIcons, withoutLinks } from "./plainText";
import { check } from "./probe";
import { readSetting, writeInterpreter } from "./settings";

type Item = QuickPickItem & { choose(): Thenable<string | undefined> };

export async function chooseInterpreter(server: FolderServer, { bundled, python }: Host): Promise<void> {
  const folder = server.folder?.uri;
  const current = readSetting("interpreter", folder);
  if (python.isInstalled && !current) return commands.executeCommand("python.setInterpreter");

  const checkHere = (path: string) => check(expand(path, folder?.fsPath), bundled, folder?.fsPath);
  const askForPath = () =>
    window.showInputBox({
      prompt: "The path of a Python that has torch, or of its environment's folder",
      value: current,
      ignoreFocusOut: true,
      validateInput: (path) => (path.trim() ? undefined : "Type a path."),
    });

  const list = async (): Promise<Item[]> => {
    const found = await Promise.all((await usualPlaces(folder?.fsPath)).map(checkHere));
    const automatic = python.isInstalled ? "Follow the Python extension" : "Choose automatically";
    return [
      { label: "$(edit) Enter a path…", choose: askForPath },
      ...found
        .filter(({ versions }) => versions)
        .map(({ path, versions, problem }) => ({
          label: `${problem ? "$(warning)" : "$(check)"} ${withoutIcons(path)}`,
          description: withoutIcons(versions),
          choose: async () => path,
        })),
      ...(current ? [{ label: `$(discard) ${automatic}`, choose: async () => "" }] : []),
    ];
  };

  const title = withoutLinks(`FlopLens: interpreter${server.folder ? ` for ${server.folder.name}` : ""}`);
  const path = await (await window.showQuickPick(list(), { title }))?.choose();
  if (path === undefined) return;
  await writeInterpreter(path.trim(), folder);
  await server.restart();
}
