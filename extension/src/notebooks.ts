/** A notebook is one file to FlopLens, and each of its cells a document to VS Code. */
import { type NotebookDocument, Uri, workspace } from "vscode";

export const NOTEBOOK_TYPE = "jupyter-notebook";

export function notebookOf(uri: Uri): NotebookDocument | undefined {
  const name = uri.toString();
  return workspace.notebookDocuments.find(
    (notebook) =>
      notebook.notebookType === NOTEBOOK_TYPE &&
      notebook.uri.path === uri.path &&
      (notebook.uri.toString() === name ||
        notebook.getCells().some(({ document }) => document.uri.toString() === name)),
  );
}

/** For a cell, its notebook. The server and VS Code may also percent-encode the same file differently. */
export function fileOf(uri: Uri | string): string {
  const parsed = typeof uri === "string" ? Uri.parse(uri) : uri;
  return (notebookOf(parsed)?.uri ?? parsed).toString();
}
