/** Follows the interpreter selected in the Python Environments or the Python extension. Either may be absent. */
import type { PythonExtension as PythonApi } from "@vscode/python-extension";
import {
  type Disposable,
  type Event,
  EventEmitter,
  extensions,
  type LogOutputChannel,
  type Uri,
} from "vscode";
import { messageOf } from "./plainText";

/** The part of https://github.com/microsoft/vscode-python-environments/blob/main/src/api.ts that is used. */
interface EnvironmentsApi {
  getEnvironment(scope: Uri | undefined): Promise<{ execInfo: { run: { executable: string } } } | undefined>;
  onDidChangeEnvironment: Event<unknown>;
}

type Ask = (folder: Uri | undefined) => Promise<string | undefined>;

export class PythonExtension implements Disposable {
  private readonly changed = new EventEmitter<void>();
  readonly onDidChange = this.changed.event;
  private readonly subscriptions: Disposable[] = [this.changed];
  private sources: Promise<(Ask | undefined)[]> | undefined;

  constructor(private readonly log: LogOutputChannel) {}

  get isInstalled(): boolean {
    return extensions.getExtension("ms-python.python") !== undefined;
  }

  async selected(folder: Uri | undefined): Promise<string | undefined> {
    for (const ask of await this.connected()) {
      const path = ask && (await this.tolerate(ask(folder)));
      if (path) return path;
    }
    return undefined;
  }

  /** If it is not the folder's. The Python extension has it from the Jupyter extension, which starts no kernel for that. */
  async ofKernel(notebook: Uri, folder: Uri | undefined): Promise<string | undefined> {
    const [, ask] = await this.connected();
    const [own, usual] = (ask && (await this.tolerate(Promise.all([ask(notebook), ask(folder)])))) ?? [];
    return own === usual ? undefined : own;
  }

  private connected(): Promise<(Ask | undefined)[]> {
    this.sources ??= Promise.all([this.tolerate(this.environments()), this.tolerate(this.python())]);
    return this.sources;
  }

  private async environments(): Promise<Ask | undefined> {
    const api = await extensions
      .getExtension<EnvironmentsApi | undefined>("ms-python.vscode-python-envs")
      ?.activate();
    if (!api?.getEnvironment) return undefined;
    this.subscriptions.push(api.onDidChangeEnvironment(() => this.changed.fire()));
    return async (folder) => (await api.getEnvironment(folder))?.execInfo.run.executable;
  }

  private async python(): Promise<Ask | undefined> {
    const api = (await extensions.getExtension<PythonApi | undefined>("ms-python.python")?.activate())
      ?.environments;
    if (!api) return undefined;
    this.subscriptions.push(api.onDidChangeActiveEnvironmentPath(() => this.changed.fire()));
    return async (folder) =>
      (await api.resolveEnvironment(api.getActiveEnvironmentPath(folder)))?.executable.uri?.fsPath;
  }

  private tolerate<T>(work: Promise<T>): Promise<T | undefined> {
    return work.catch((error) => {
      this.log.warn(`Could not ask the Python extension for its interpreter: ${messageOf(error)}`);
      return undefined;
    });
  }

  dispose(): void {
    for (const subscription of this.subscriptions) subscription.dispose();
  }
}
