/**
 * A bar at the start of each costly line, which shows its share however long the line is.
 *
 * The bars lie in the indentation. An icon in the gutter itself would take the click that sets a breakpoint.
 */
import {
  type DecorationRenderOptions,
  Disposable,
  OverviewRulerLane,
  Range,
  type TextEditor,
  type TextEditorDecorationType,
  ThemeColor,
  window,
  workspace,
} from "vscode";
import { isPython } from "./documents";
import type { LineShare } from "./protocol";
import type { Servers } from "./servers";
import { readSetting } from "./settings";

/** The width of a whole model's cost. */
const WIDEST_CHARACTERS = 6;
const STEPS_IN_A_CHARACTER = 4;
/** After a keystroke the hints go first, and meanwhile VS Code keeps the bars in step with the edit. */
const PAUSE_MS = 300;

/** It takes no room from the line. One that is wider than the indentation runs beneath the code. */
function barOf({ share, is_costliest }: LineShare, indentation: number): DecorationRenderOptions {
  const steps = Math.ceil(Math.min(share, 1) * WIDEST_CHARACTERS * STEPS_IN_A_CHARACTER);
  const width = steps / STEPS_IN_A_CHARACTER;
  const [height, drop] = width < indentation ? ["0.65em", "0"] : ["0.2em", "-0.35em"];
  const colour = new ThemeColor(is_costliest ? "floplens.costliestLine" : "floplens.shareBar");
  return {
    before: {
      contentText: "",
      width: `${width}ch`,
      height,
      margin: `0 -${width}ch ${drop} 0`,
      backgroundColor: colour,
    },
    overviewRulerColor: is_costliest ? colour : undefined,
    overviewRulerLane: OverviewRulerLane.Center,
  };
}

export function createMarks(servers: Servers): Disposable {
  /** By their looks. */
  const types = new Map<string, TextEditorDecorationType>();

  async function draw(editor: TextEditor): Promise<void> {
    const { uri, version } = editor.document;
    const scope = servers.scopeOf(uri);
    const isWanted = readSetting("enabled", scope) && readSetting("markCostliest", scope);
    const server = isWanted ? servers.existing(uri) : undefined;
    const lines = await server?.request("floplens/shares", { uri: uri.toString() }).catch(() => undefined);
    if (editor.document.version !== version) return drawSoon();
    const ranges = new Map<string, Range[]>();
    for (const each of lines?.filter(({ line }) => line < editor.document.lineCount) ?? []) {
      const { text, firstNonWhitespaceCharacterIndex } = editor.document.lineAt(each.line);
      const tab = " ".repeat(Number(editor.options.tabSize));
      const bar = barOf(each, text.slice(0, firstNonWhitespaceCharacterIndex).replaceAll("\t", tab).length);
      const looks = JSON.stringify(bar);
      if (!types.has(looks)) types.set(looks, window.createTextEditorDecorationType(bar));
      ranges.set(looks, [...(ranges.get(looks) ?? []), new Range(each.line, 0, each.line, 0)]);
    }
    for (const [looks, type] of types) editor.setDecorations(type, ranges.get(looks) ?? []);
  }

  let timer: NodeJS.Timeout | undefined;
  function drawSoon(): void {
    timer ??= setTimeout(() => {
      timer = undefined;
      for (const editor of window.visibleTextEditors) if (isPython(editor.document)) void draw(editor);
    }, PAUSE_MS);
  }

  return Disposable.from(
    new Disposable(() => {
      clearTimeout(timer);
      for (const type of types.values()) type.dispose();
    }),
    servers.onDidChangeFigures(drawSoon),
    window.onDidChangeVisibleTextEditors(drawSoon),
    workspace.onDidChangeConfiguration((event) => event.affectsConfiguration("floplens") && drawSoon()),
  );
}
