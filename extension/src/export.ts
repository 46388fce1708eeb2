/** Saves a model's figures as a file. */
import path from "node:path";
import { Uri, window } from "vscode";
import type { FolderServer } from "./folderServer";
import { fileOf } from "./notebooks";
import type { ModelRef } from "./protocol";

const FORMATS = [
  { label: "HTML", description: "One page that needs no other file", ending: "html" },
  { label: "Markdown", description: "For a pull request or a README", ending: "md" },
  { label: "CSV", description: "Every layer and line, for a spreadsheet", ending: "csv" },
  { label: "JSON", description: "The whole report, which floplens diff can compare", ending: "json" },
  { label: "Chrome trace", description: "The forecast timeline, which Perfetto opens", ending: "trace" },
  {
    label: "Memory snapshot",
    description: "Every allocation, which PyTorch's memory viewer opens",
    ending: "pickle",
  },
];

export async function exportModel(server: FolderServer, ref: ModelRef): Promise<void> {
  const format = await window.showQuickPick(FORMATS, { title: "Export the figures as" });
  if (!format) return;
  const source = Uri.parse(fileOf(ref.uri));
  const name = `${ref.name ?? path.parse(source.path).name}.floplens.${format.ending}`;
  const target = await window.showSaveDialog({
    defaultUri: source.scheme === "file" ? Uri.joinPath(source, "..", name) : undefined,
    filters: { [format.label]: [format.ending] },
  });
  if (!target) return;
  if (target.scheme !== "file") throw new Error("Choose a folder on the machine that has the model.");
  const reply = await server.request("floplens/export", { ...ref, path: target.fsPath });
  if (!reply || reply.error) throw new Error(reply?.error ?? "The server has stopped.");
  window.setStatusBarMessage("FlopLens: exported", 5000);
}
