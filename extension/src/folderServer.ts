/** The life of one workspace folder's server: choosing its interpreter, starting, restarting and stopping. */
import {
  type CancellationToken,
  CancellationTokenSource,
  commands,
  type LogOutputChannel,
  type Uri,
  type WorkspaceFolder,
  window,
} from "vscode";
import {
  DidChangeConfigurationNotification,
  DidChangeWatchedFilesNotification,
  type FileEvent,
} from "vscode-languageclient/node";
import { Client } from "./client";
import { expand, firstUsable, usualPlaces } from "./interpreter";
import { messageOf, withoutLinks } from "./plainText";
import { type Checked, check } from "./probe";
import type { Progress, Requests, Status } from "./protocol";
import type { PythonExtension } from "./pythonExtension";
import { Restarts } from "./restarts";
import { readSetting, serverSettings } from "./settings";

/** What all the folders' servers share. */
export interface Host {
  bundled: string;
  log: LogOutputChannel;
  python: PythonExtension;
}

export interface Listener {
  owns(server: FolderServer, uri: Uri): boolean;
  statusChanged(): void;
  /** Without a URI, any file's figures may have changed. */
  figuresChanged(uri?: string): void;
  progressed(progress: Progress): void;
}

const IDLE: Status = { busy: false, message: "", problem: null };

export class FolderServer {
  status = IDLE;
  interpreter: Checked | undefined;
  private client: Client | undefined;
  private readonly restarts = new Restarts(() => this.start());
  /** The choice that the last start was made from; empty if nobody had chosen. */
  private chosen = "";
  private wanted = false;
  private announced: string | null = null;

  constructor(
    readonly folder: WorkspaceFolder | undefined,
    /** The interpreter of the notebooks that it is for. */
    readonly kernel: string | undefined,
    private readonly host: Host,
    private readonly listener: Listener,
  ) {
    void this.restarts.now();
  }

  get isRunning(): boolean {
    return this.client?.isRunning() ?? false;
  }

  /** Until the user shows an interest in torch here, an interpreter without it is not worth a message. */
  want(): void {
    this.wanted = true;
    this.announce();
  }

  restart(): Promise<void> {
    this.announced = null;
    return this.restarts.soon();
  }

  /** Restarts if another interpreter has been chosen, or if a faulty one has been mended since. */
  async reconsiderInterpreter(): Promise<void> {
    await this.restarts.settled();
    const mended = async () =>
      this.interpreter?.problem && !(await this.findInterpreter(this.chosen)).problem;
    if ((await this.choice()) !== this.chosen || (await mended())) await this.restart();
  }

  async sendSettings(): Promise<void> {
    const settings = () => ({ floplens: serverSettings(this.folder?.uri) });
    await (await this.running())?.sendNotification(DidChangeConfigurationNotification.type, {
      settings: settings(),
    });
  }

  async sendFileEvents(changes: FileEvent[]): Promise<void> {
    await (await this.running())?.sendNotification(DidChangeWatchedFilesNotification.type, { changes });
  }

  /** Waits for a start in progress. Gives undefined if there is no server to ask. */
  async request<M extends keyof Requests>(
    method: M,
    params: Requests[M][0],
    token: CancellationToken = new CancellationTokenSource().token,
  ): Promise<Requests[M][1] | undefined> {
    return (await this.running())?.sendRequest(method, params, token);
  }

  /** For a command of the user's: tells whether the server runs, and if not says why, even if it was said before. */
  async demand(): Promise<boolean> {
    if (await this.running()) return true;
    await this.reconsiderInterpreter();
    this.announced = null;
    this.want();
    return this.isRunning;
  }

  async dispose(): Promise<void> {
    await this.restarts.end();
    await this.stop();
  }

  private async running(): Promise<Client | undefined> {
    await this.restarts.settled();
    return this.isRunning ? this.client : undefined;
  }

  private async choice(): Promise<string> {
    if (this.kernel) return this.kernel;
    const setting = expand(readSetting("interpreter", this.folder?.uri), this.folder?.uri.fsPath);
    return setting || ((await this.host.python.selected(this.folder?.uri)) ?? "");
  }

  private async findInterpreter(chosen: string): Promise<Checked> {
    const folder = this.folder?.uri.fsPath;
    const checkHere = (path: string) => check(path, this.host.bundled, folder);
    return chosen ? checkHere(chosen) : firstUsable(await usualPlaces(folder), checkHere);
  }

  private async start(): Promise<void> {
    this.setStatus({ busy: true, message: "Starting", problem: null });
    await this.stop();
    try {
      this.chosen = await this.choice();
      this.interpreter = await this.findInterpreter(this.chosen);
      if (this.interpreter.problem) this.fail(this.interpreter.problem);
      else await this.connect(this.interpreter);
    } catch (error) {
      this.client = undefined;
      this.host.log.error(messageOf(error));
      this.fail("The FlopLens server did not start. The log says why.");
    }
    this.listener.figuresChanged();
  }

  private async connect({ path, versions }: Checked): Promise<void> {
    const name = this.folder?.name ?? "loose files";
    this.host.log.info(`Starting for ${name} with ${path} (${versions})`);
    let started = false;
    const client: Client = new Client({
      ...this.host,
      interpreter: path,
      folder: this.folder,
      owns: (uri) => this.listener.owns(this, uri),
      onCrash: () => started && this.client === client && this.crashed(),
    });
    this.client = client;
    client.onNotification("floplens/status", (status: Status) => {
      if (this.client === client) this.setStatus(status);
    });
    client.onNotification("floplens/changed", ({ uri }: { uri: string }) =>
      this.listener.figuresChanged(uri),
    );
    client.onNotification("floplens/progress", (progress: Progress) => this.listener.progressed(progress));
    const starting = this.status;
    await client.start();
    started = true;
    this.host.log.info(`The server for ${name} is process ${client.serverProcess?.pid}`);
    this.setStatus(this.status === starting ? IDLE : this.status);
  }

  private async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    // The library kills a server that does not stop in time, and then rejects.
    await client?.dispose().catch((error) => this.host.log.warn(messageOf(error)));
  }

  private crashed(): void {
    this.client = undefined;
    if (!this.restarts.afterCrash()) this.fail("The FlopLens server keeps stopping. The log says why.");
    this.listener.figuresChanged();
  }

  private fail(problem: string): void {
    this.host.log.warn(problem);
    this.setStatus({ ...IDLE, problem });
    this.announce();
  }

  private setStatus(status: Status): void {
    this.status = status;
    this.listener.statusChanged();
  }

  private announce(): void {
    const { problem } = this.status;
    if (!this.wanted || this.client || !problem || problem === this.announced) return;
    this.announced = problem;
    const [choose, log] = ["Choose Interpreter", "Show Log"];
    const buttons = this.interpreter?.problem ? [choose] : [log, choose];
    void window.showWarningMessage(withoutLinks(problem), ...buttons).then((button) => {
      if (button === choose) void commands.executeCommand("floplens.chooseInterpreter", this.folder?.uri);
      if (button === log) this.host.log.show();
    });
  }
}
