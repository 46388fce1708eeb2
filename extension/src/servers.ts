/** Gives each Python file to exactly one folder's server, and starts that server when it is first needed. */
import {
  type Disposable,
  EventEmitter,
  type TextDocument,
  type Uri,
  type WorkspaceFolder,
  window,
  workspace,
} from "vscode";
import { FileChangeType, type FileEvent } from "vscode-languageclient/node";
import { SCHEMES } from "./client";
import { FolderServer, type Host, type Listener } from "./folderServer";
import type { Progress } from "./protocol";
import { readSetting } from "./settings";

/** What may show how a model is built. The server itself keeps an eye on the files that a count has read. */
const WATCHED = "**/{*.py,*.md,*.json,*.yaml,*.yml,pyproject.toml,.git/logs/HEAD}";
const FILE_EVENT_BATCH_MS = 200;

export function isPython(document: TextDocument): boolean {
  return document.languageId === "python" && SCHEMES.includes(document.uri.scheme);
}

export function mentionsTorch(document: TextDocument): boolean {
  return /\b(?:import|from)\s+(?:torch|transformers|diffusers|lightning|pytorch_lightning|trl)|\btorch\.\w/.test(
    document.getText(),
  );
}

const keyOf = (folder: WorkspaceFolder | undefined) => folder?.uri.toString() ?? "";

export class Servers {
  private readonly status = new EventEmitter<void>();
  private readonly figures = new EventEmitter<string | undefined>();
  private readonly progress = new EventEmitter<Progress>();
  readonly onDidChangeStatus = this.status.event;
  readonly onDidChangeFigures = this.figures.event;
  readonly onProgress = this.progress.event;

  private readonly byFolder = new Map<string, FolderServer>();
  /** A file outside every folder stays with the folder from which the user reached it. */
  private readonly adopted = new Map<string, WorkspaceFolder | undefined>();
  private lastFolder: WorkspaceFolder | undefined;
  private fileEvents: FileEvent[] = [];
  private readonly subscriptions: Disposable[];

  private readonly listener: Listener = {
    owns: (server, uri) => keyOf(this.folderOf(uri)) === keyOf(server.folder),
    statusChanged: () => this.status.fire(),
    figuresChanged: (uri) => this.figures.fire(uri),
    progressed: (progress) => this.progress.fire(progress),
  };

  constructor(private readonly host: Host) {
    const watcher = workspace.createFileSystemWatcher(WATCHED);
    const reconsider = () => this.each((server) => server.reconsiderInterpreter());
    let wasFocused = window.state.focused;
    this.subscriptions = [
      this.status,
      this.figures,
      this.progress,
      watcher,
      watcher.onDidCreate((uri) => this.fileChanged(uri, FileChangeType.Created)),
      watcher.onDidChange((uri) => this.fileChanged(uri, FileChangeType.Changed)),
      watcher.onDidDelete((uri) => this.fileChanged(uri, FileChangeType.Deleted)),
      window.onDidChangeVisibleTextEditors(() => this.serveVisible()),
      window.onDidChangeActiveTextEditor(() => this.serveVisible()),
      workspace.onDidOpenTextDocument(() => this.serveVisible()),
      workspace.onDidSaveTextDocument(() => this.serveVisible()),
      workspace.onDidChangeWorkspaceFolders(() => this.reassign()),
      workspace.onDidChangeConfiguration((event) => {
        if (!event.affectsConfiguration("floplens")) return;
        if (event.affectsConfiguration("floplens.interpreter")) void reconsider();
        void this.each((server) => server.sendSettings());
        this.serveVisible();
      }),
      host.python.onDidChange(reconsider),
      // The user may be back from installing torch in a terminal.
      window.onDidChangeWindowState(({ focused }) => {
        if (focused && !wasFocused) void reconsider();
        wasFocused = focused;
      }),
    ];
    this.serveVisible();
  }

  /** The file's server, if it has been started. */
  existing(uri: Uri | undefined): FolderServer | undefined {
    return this.byFolder.get(keyOf(this.folderOf(uri)));
  }

  serve(uri: Uri | undefined): FolderServer {
    const folder = this.folderOf(uri);
    const server = this.existing(uri) ?? new FolderServer(folder, this.host, this.listener);
    this.byFolder.set(keyOf(folder), server);
    return server;
  }

  /** The scope of the settings that apply to a file. */
  scopeOf(uri: Uri | undefined): Uri | undefined {
    return this.folderOf(uri)?.uri;
  }

  restart(): Promise<void> {
    return this.each((server) => server.restart());
  }

  async dispose(): Promise<void> {
    for (const subscription of this.subscriptions) subscription.dispose();
    await this.each((server) => server.dispose());
  }

  private folderOf(uri: Uri | undefined): WorkspaceFolder | undefined {
    const fallback = this.lastFolder ?? workspace.workspaceFolders?.[0];
    if (!uri) return fallback;
    const folder = workspace.getWorkspaceFolder(uri);
    if (folder) return folder;
    if (!this.adopted.has(uri.toString())) this.adopted.set(uri.toString(), fallback);
    return this.adopted.get(uri.toString());
  }

  private serveVisible(): void {
    const active = window.activeTextEditor?.document;
    if (active && isPython(active)) this.lastFolder = this.folderOf(active.uri);
    for (const { document } of window.visibleTextEditors) {
      if (!isPython(document) || !readSetting("enabled", this.scopeOf(document.uri))) continue;
      const server = this.serve(document.uri);
      if (mentionsTorch(document)) server.want();
    }
  }

  /** Any file may have a new owner, and a server hears of a file only when it opens, so all start afresh. */
  private async reassign(): Promise<void> {
    const stopped = this.each((server) => server.dispose());
    this.byFolder.clear();
    this.adopted.clear();
    this.lastFolder = undefined;
    this.serveVisible();
    await stopped;
  }

  /** Every server hears of every file, since a model may import from another folder. */
  private fileChanged(uri: Uri, type: FileChangeType): void {
    if (this.fileEvents.push({ uri: uri.toString(), type }) > 1) return;
    setTimeout(() => {
      const changes = this.fileEvents;
      this.fileEvents = [];
      void this.each((server) => server.sendFileEvents(changes));
    }, FILE_EVENT_BATCH_MS);
  }

  private async each(action: (server: FolderServer) => Promise<void>): Promise<void> {
    for (const result of await Promise.allSettled([...this.byFolder.values()].map(action)))
      if (result.status === "rejected") this.host.log.error(result.reason);
  }
}
