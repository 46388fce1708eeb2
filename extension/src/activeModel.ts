/** The model that the panel, the marks and the status item are about. It follows the editor and its cursor. */
import {
  commands,
  type Disposable,
  EventEmitter,
  type LogOutputChannel,
  Range,
  Uri,
  window,
  workspace,
} from "vscode";
import { activeCode, onDidChangeActiveCode } from "./documents";
import { fileOf } from "./notebooks";
import { messageOf } from "./plainText";
import type { FileLine, ModelRef, View } from "./protocol";
import type { Servers } from "./servers";
import { readSetting } from "./settings";

/** A large model's view takes the server a while, and after a keystroke the hints and lenses should go first. */
const REFRESH_PAUSE_MS = 250;

/** The server and VS Code may percent-encode the same file differently. */
const canonical = (uri: string) => Uri.parse(uri).toString();

function withCanonicalUris(view: View): View {
  const known = new Map<string, string>();
  const holders = [
    view.error,
    view.memory,
    view.run,
    ...(view.run?.doubts ?? []),
    ...view.scenario.sources,
    ...view.assumptions,
    ...view.advice,
    ...(view.baseline?.changes ?? []),
    ...view.layers,
    ...view.lines,
    ...(view.memory?.timeline ?? []),
  ];
  for (const located of [view, ...holders.map((holder) => holder?.place)]) {
    if (!located) continue;
    if (!known.has(located.uri)) known.set(located.uri, canonical(located.uri));
    located.uri = known.get(located.uri) ?? located.uri;
  }
  return view;
}

function modelAbove(view: View, line: number): string | undefined {
  if (view.run) return view.name;
  return view.models.toSorted((a, b) => a.line - b.line).findLast((model) => model.line <= line)?.name;
}

function runsThrough(view: View, { uri, line }: FileLine): boolean {
  return [...view.layers, ...view.lines].some(({ place }) => place?.uri === uri && place.line === line);
}

export class ActiveModel implements Disposable {
  private readonly changed = new EventEmitter<void>();
  private readonly cursorMoved = new EventEmitter<FileLine>();
  readonly onDidChange = this.changed.event;
  readonly onDidMoveCursor = this.cursorMoved.event;

  view: View | null = null;
  private ref: ModelRef | undefined;
  private cursor: FileLine | undefined;
  /** Where a click in the panel has sent the cursor, which must not take the panel elsewhere. */
  private revealed: FileLine | undefined;
  private isRevealing = false;
  private loading: Promise<void> | undefined;
  private isOutdated = false;
  private timer: NodeJS.Timeout | undefined;
  private readonly subscriptions: Disposable[];

  constructor(
    private readonly servers: Servers,
    private readonly log: LogOutputChannel,
  ) {
    this.subscriptions = [
      this.changed,
      this.cursorMoved,
      onDidChangeActiveCode(() => this.follow()),
      window.onDidChangeTextEditorSelection(({ textEditor }) => {
        if (textEditor === window.activeTextEditor) this.follow();
      }),
      workspace.onDidCloseTextDocument(({ uri }) => this.forget(uri)),
      workspace.onDidCloseNotebookDocument(({ uri }) => this.forget(uri)),
      servers.onDidChangeFigures((uri) => {
        if (!uri || this.isAbout(uri)) this.refreshSoon();
      }),
    ];
    this.follow();
  }

  /** The file that is being followed, whether or not it has a model. */
  get uri(): Uri | undefined {
    return this.ref && Uri.parse(this.ref.uri);
  }

  get scope(): Uri | undefined {
    return this.servers.scopeOf(this.uri);
  }

  /** The model's own word comes first, since pyproject.toml can also switch training on. */
  get isTraining(): boolean {
    return this.view?.train ?? readSetting("train", this.scope);
  }

  async show(ref: ModelRef): Promise<View | null> {
    this.ref = { ...ref, uri: canonical(ref.uri) };
    await this.refresh();
    return this.view;
  }

  async reveal(place: FileLine): Promise<void> {
    const uri = Uri.parse(place.uri);
    if (this.view) this.ref = { uri: this.view.uri, name: this.view.name };
    const shown = window.visibleTextEditors.find((editor) => editor.document.uri.toString() === place.uri);
    this.revealed = place;
    this.isRevealing = true;
    try {
      // A preview tab would replace the model's own, and so close the file that the panel is about.
      const selection = new Range(place.line, 0, place.line, 0);
      // `showTextDocument` fails for a cell that is out of view, since it has no editor to give back yet.
      await commands.executeCommand("vscode.open", uri, {
        selection,
        preserveFocus: true,
        preview: false,
        viewColumn: shown?.viewColumn,
      });
    } finally {
      this.isRevealing = false;
    }
  }

  /** One request at a time: changes that arrive meanwhile are fetched together afterwards. */
  refresh(): Promise<void> {
    this.isOutdated = true;
    this.loading ??= this.load().finally(() => {
      this.loading = undefined;
    });
    return this.loading;
  }

  private isAbout(uri: string): boolean {
    return !!this.ref && fileOf(uri) === fileOf(this.ref.uri);
  }

  private forget(closed: Uri): void {
    if (closed.toString() !== this.ref?.uri) return;
    this.ref = this.cursor = this.revealed = undefined;
    this.follow();
    void this.refresh();
  }

  private refreshSoon(): void {
    this.timer ??= setTimeout(() => {
      this.timer = undefined;
      void this.refresh();
    }, REFRESH_PAUSE_MS);
  }

  private async load(): Promise<void> {
    while (this.isOutdated) {
      this.isOutdated = false;
      const view = await this.fetch().catch((error) => {
        this.log.warn(`Could not get the model's figures: ${messageOf(error)}`);
        return null;
      });
      if (view && !this.isAbout(view.uri) && this.isOutdated) continue;
      this.view = view ? withCanonicalUris(view) : null;
      this.changed.fire();
    }
  }

  private async fetch(): Promise<View | null | undefined> {
    const [ref, server] = [this.ref, this.servers.existing(this.uri)];
    if (!ref || !server || !readSetting("enabled", this.scope)) return null;
    const view = await server.request("floplens/view", ref);
    // The named class may have been renamed since.
    return view ?? (ref.name ? server.request("floplens/view", { uri: ref.uri, line: ref.line }) : null);
  }

  private follow(): void {
    const code = activeCode();
    if (!code) return;
    const cursor = { uri: code.document.uri.toString(), line: code.line ?? 0 };
    if (code.line === undefined && this.isAbout(cursor.uri)) return;
    const previous = this.cursor;
    this.cursor = cursor;
    if (this.isRevealing || (cursor.uri === this.revealed?.uri && cursor.line === this.revealed.line)) return;
    this.revealed = undefined;
    if (cursor.uri === previous?.uri && cursor.line === previous.line) return;
    this.cursorMoved.fire(cursor);

    const { view, ref } = this;
    if (!ref || !this.isAbout(cursor.uri)) void this.show(cursor);
    else if (view && runsThrough(view, cursor)) this.ref = { ...cursor, name: view.name };
    else if (
      view &&
      previous?.uri === view.uri &&
      modelAbove(view, cursor.line) === modelAbove(view, previous.line)
    )
      this.ref = { ...ref, line: cursor.line };
    else void this.show(cursor);
  }

  dispose(): void {
    clearTimeout(this.timer);
    for (const subscription of this.subscriptions) subscription.dispose();
  }
}
