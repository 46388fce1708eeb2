/** Which documents are FlopLens's concern, and which of them the user is looking at. */
import { Disposable, type TextDocument, window } from "vscode";
import { SCHEMES } from "./client";
import { notebookOf } from "./notebooks";

export function isPython(document: TextDocument): boolean {
  return (
    document.languageId === "python" && (SCHEMES.includes(document.uri.scheme) || !!notebookOf(document.uri))
  );
}

export function mentionsTorch(document: TextDocument): boolean {
  const cells = notebookOf(document.uri)?.getCells() ?? [{ document }];
  return /\b(?:import|from)\s+(?:torch|transformers|diffusers|lightning|pytorch_lightning|trl)|\btorch\.\w/.test(
    cells.map((cell) => cell.document.getText()).join("\n"),
  );
}

/** A notebook that is at a cell of text has no cursor in its code, and its first Python cell stands for it. */
export function activeCode(): { document: TextDocument; line?: number } | undefined {
  const editor = window.activeTextEditor;
  if (editor && isPython(editor.document))
    return { document: editor.document, line: editor.selection.active.line };
  const cells = window.activeNotebookEditor?.notebook.getCells() ?? [];
  const document = cells.map((cell) => cell.document).find(isPython);
  return document && { document };
}

export function onDidChangeActiveCode(listener: () => void): Disposable {
  return Disposable.from(
    window.onDidChangeActiveTextEditor(listener),
    window.onDidChangeActiveNotebookEditor(listener),
  );
}
