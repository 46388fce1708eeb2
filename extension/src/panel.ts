/** Hosts the side panel's webview and keeps it supplied with the active model. */
import {
  type CancellationToken,
  commands,
  Disposable,
  env,
  type LogOutputChannel,
  Uri,
  type Webview,
  type WebviewView,
  type WebviewViewProvider,
  window,
} from "vscode";
import type { ActiveModel } from "./activeModel";
import { Answers } from "./answers";
import { explained, report } from "./failures";
import {
  type Absence,
  type FromPanel,
  PANEL_COMMANDS,
  QUESTIONS,
  type Question,
  type ToPanel,
} from "./messages";
import { withProgress } from "./progress";
import type { Outcome, Target, View } from "./protocol";
import type { Servers } from "./servers";
import { readSetting, writeSetting } from "./settings";

const VIEW_ID = "floplens.panel";

function page(webview: Webview, dist: Uri): string {
  const asset = (name: string) => webview.asWebviewUri(Uri.joinPath(dist, name));
  const nonce = crypto.randomUUID();
  const policy = `default-src 'none'; base-uri 'none'; form-action 'none'; style-src ${webview.cspSource}; script-src 'nonce-${nonce}'`;
  return `<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="${policy}">
<title>FlopLens</title>
<link rel="stylesheet" href="${asset("panel.css")}">
</head>
<body><script nonce="${nonce}" src="${asset("panel.js")}"></script></body>
</html>`;
}

export class Panel implements WebviewViewProvider, Disposable {
  private host: WebviewView | undefined;
  /** VS Code destroys a hidden webview's page, and a new page hears nothing until it says that it is ready. */
  private isReady = false;
  private selection: ToPanel | undefined;
  private targets: Target[] = [];
  private readonly answers = new Answers(() => this.sendAnswers());
  private readonly subscriptions: Disposable;

  constructor(
    private readonly extension: Uri,
    private readonly servers: Servers,
    private readonly model: ActiveModel,
    private readonly log: LogOutputChannel,
  ) {
    this.subscriptions = Disposable.from(
      window.registerWebviewViewProvider(VIEW_ID, this),
      model.onDidChange(() => this.sendState()),
      model.onDidMoveCursor((place) => this.point({ type: "cursor", place })),
      servers.onDidChangeStatus(() => model.view || this.sendState()),
    );
  }

  resolveWebviewView(host: WebviewView): void {
    const dist = Uri.joinPath(this.extension, "dist");
    this.host = host;
    host.webview.options = { enableScripts: true, enableForms: false, localResourceRoots: [dist] };
    host.webview.html = page(host.webview, dist);
    host.webview.onDidReceiveMessage((message: FromPanel) =>
      this.receive(message).catch((error) => report(error, this.log)),
    );
    host.onDidChangeVisibility(() => host.visible && this.sendState());
    host.onDidDispose(() => {
      this.host = undefined;
      this.isReady = false;
    });
  }

  /** Leaves the keyboard where it is. */
  async reveal(): Promise<void> {
    if (this.host) this.host.show(true);
    else await commands.executeCommand(`${VIEW_ID}.focus`, { preserveFocus: true });
  }

  select(path: string): void {
    this.point({ type: "select", path, isFromLens: true });
  }

  private point(selection: ToPanel): void {
    this.selection = selection;
    this.send(selection);
  }

  private send(message: ToPanel): void {
    if (this.isReady && this.host?.visible) void this.host.webview.postMessage(message);
  }

  private sendState(): void {
    const { view } = this.model;
    this.send(
      view ? { type: "view", view, targets: this.targets } : { type: "absent", absence: this.absence() },
    );
    this.sendAnswers();
    if (view && this.isReady && !this.targets.length) void this.loadTargets();
  }

  private sendAnswers(): void {
    if (this.model.view) this.send({ type: "asked", asked: this.answers.about(this.model.view) });
  }

  private async loadTargets(): Promise<void> {
    const server = this.servers.existing(this.model.uri);
    this.targets = (await server?.request("floplens/targets", {}).catch(() => undefined)) ?? [];
    if (this.targets.length) this.sendState();
  }

  private absence(): Absence {
    if (!readSetting("enabled", this.model.scope)) return { reason: "hidden" };
    const server = this.model.uri && this.servers.existing(this.model.uri);
    if (!server) return { reason: "no file" };
    const { problem, busy } = server.status;
    if (problem) return { reason: server.interpreter?.problem ? "interpreter" : "server", problem };
    return { reason: busy ? "busy" : "no model" };
  }

  private async answer({ uri, name }: View, { method, params }: Question): Promise<Outcome> {
    const server = this.servers.existing(Uri.parse(uri));
    const request = async (token?: CancellationToken) =>
      server?.request(method, { ...params, uri, name }, token);
    const isLong = method === "floplens/plan";
    try {
      const answer = await (isLong ? withProgress(this.servers, uri, "Planning", request) : request());
      return answer ?? { error: "It was stopped." };
    } catch (error) {
      return { error: explained(error, this.log) };
    }
  }

  private async receive(message: FromPanel): Promise<void> {
    const { view, uri, scope } = this.model;
    switch (message.type) {
      case "ready":
        this.isReady = true;
        this.sendState();
        if (this.selection) this.send(this.selection);
        break;
      case "reveal":
        this.selection = undefined;
        await this.model.reveal(message.place);
        break;
      case "fault":
        this.log.error(message.text);
        break;
      case "ask":
        if (view && QUESTIONS.includes(message.question.method))
          await this.answers.ask(view, message.question, () => this.answer(view, message.question));
        break;
      case "timeline": {
        const params = view && { ...message.stretch, uri: view.uri, name: view.name };
        const answer = params && this.servers.existing(uri)?.request("floplens/timeline", params);
        const timeline = await answer?.catch((error) => void explained(error, this.log));
        this.send({ type: "timeline", id: message.id, timeline: timeline ?? null });
        break;
      }
      case "copy":
        await env.clipboard.writeText(message.text);
        window.setStatusBarMessage("FlopLens: copied", 5000);
        break;
      case "show":
        if (view) await this.model.show({ uri: view.uri, name: message.name });
        break;
      case "set":
        await writeSetting(message.key, message.value, scope);
        break;
      case "command":
        if (PANEL_COMMANDS.includes(message.command))
          await commands.executeCommand(
            `floplens.${message.command}`,
            view ? { uri: view.uri, name: view.name } : uri,
          );
        break;
    }
  }

  dispose(): void {
    this.subscriptions.dispose();
  }
}
