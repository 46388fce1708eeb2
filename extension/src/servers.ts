/**
 * Gives each Python file to exactly one folder's server, and starts that server when it is first needed.
 * A notebook whose kernel has another interpreter than its folder goes to a server with that one.
 */
import { type Disposable, EventEmitter, Uri, type WorkspaceFolder, window, workspace } from "vscode";
import { FileChangeType, type FileEvent } from "vscode-languageclient/node";
import { activeCode, isPython, mentionsTorch, onDidChangeActiveCode } from "./documents";
import { FolderServer, type Host, type Listener } from "./folderServer";
import { fileOf, NOTEBOOK_TYPE } from "./notebooks";
import type { Progress } from "./protocol";
import { readSetting } from "./settings";

/** What may show how a model is built. The server itself keeps an eye on the files that a count has read. */
const WATCHED = "**/{*.py,*.md,*.json,*.yaml,*.yml,pyproject.toml,.git/logs/HEAD}";
const FILE_EVENT_BATCH_MS = 200;

const keyOf = (folder: WorkspaceFolder | undefined, kernel = "") => `${folder?.uri ?? ""} ${kernel}`;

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
  /** By notebook, the interpreter of its kernel, unless that is its folder's. */
  private readonly kernels = new Map<string, string | undefined>();
  private lastFolder: WorkspaceFolder | undefined;
  private fileEvents: FileEvent[] = [];
  private readonly subscriptions: Disposable[];

  private readonly listener: Listener = {
    owns: (server, uri) => this.keyFor(uri) === keyOf(server.folder, server.kernel),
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
      onDidChangeActiveCode(() => this.serveVisible()),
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
      host.python.onDidChange(() => this.followKernels()),
      workspace.onDidOpenNotebookDocument(() => this.followKernels()),
      workspace.onDidCloseNotebookDocument(({ uri }) => this.release(uri)),
      // The user may be back from installing torch in a terminal.
      window.onDidChangeWindowState(({ focused }) => {
        if (focused && !wasFocused) void reconsider();
        wasFocused = focused;
      }),
    ];
    this.serveVisible();
    void this.followKernels();
  }

  /** The file's server, if it has been started. */
  existing(uri: Uri | undefined): FolderServer | undefined {
    return this.byFolder.get(this.keyFor(uri));
  }

  serve(uri: Uri | undefined): FolderServer {
    const server =
      this.existing(uri) ??
      new FolderServer(this.folderOf(uri), this.kernelOf(uri), this.host, this.listener);
    this.byFolder.set(this.keyFor(uri), server);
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

  private kernelOf(uri: Uri | undefined): string | undefined {
    return uri && this.kernels.get(fileOf(uri));
  }

  private keyFor(uri: Uri | undefined): string {
    return keyOf(this.folderOf(uri), this.kernelOf(uri));
  }

  private async followKernels(): Promise<void> {
    let hasChanged = false;
    for (const { uri } of workspace.notebookDocuments.filter((each) => each.notebookType === NOTEBOOK_TYPE)) {
      const kernel = await this.host.python.ofKernel(uri, this.scopeOf(uri));
      hasChanged ||= kernel !== this.kernelOf(uri);
      this.kernels.set(fileOf(uri), kernel);
    }
    if (hasChanged) await this.reassign();
  }

  /** A kernel's server ends with the last of its notebooks. */
  private async release(closed: Uri): Promise<void> {
    const key = this.keyFor(closed);
    const server = this.byFolder.get(key);
    const others = workspace.notebookDocuments.filter(({ isClosed }) => !isClosed);
    if (!server?.kernel || others.some(({ uri }) => this.keyFor(uri) === key)) return;
    this.byFolder.delete(key);
    await server.dispose();
  }

  private folderOf(shown: Uri | undefined): WorkspaceFolder | undefined {
    const uri = shown && Uri.parse(fileOf(shown));
    const fallback = this.lastFolder ?? workspace.workspaceFolders?.[0];
    if (!uri) return fallback;
    const folder = workspace.getWorkspaceFolder(uri);
    if (folder) return folder;
    if (!this.adopted.has(uri.toString())) this.adopted.set(uri.toString(), fallback);
    return this.adopted.get(uri.toString());
  }

  private serveVisible(): void {
    const active = activeCode();
    if (active) this.lastFolder = this.folderOf(active.document.uri);
    for (const { document } of [...window.visibleTextEditors, ...(active ? [active] : [])]) {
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
