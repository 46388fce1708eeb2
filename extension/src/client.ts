/** The language client of one folder. */
import path from "node:path";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { type LogOutputChannel, Uri, type WorkspaceFolder } from "vscode";
import { CloseAction, ErrorAction, LanguageClient, RevealOutputChannelOn } from "vscode-languageclient/node";
import { NOTEBOOK_TYPE } from "./notebooks";
import { serverSettings } from "./settings";

export const SCHEMES = ["file", "untitled"];

interface Options {
  interpreter: string;
  bundled: string;
  folder: WorkspaceFolder | undefined;
  log: LogOutputChannel;
  owns(uri: Uri): boolean;
  onCrash(): void;
}

function logLines(input: Readable, log: LogOutputChannel): void {
  createInterface({ input }).on("line", (line) => log.info(line));
}

export class Client extends LanguageClient {
  constructor({ interpreter, bundled, folder, log, owns, onCrash }: Options) {
    // A document selector cannot say "outside every folder" or "not in a nested folder", so every client
    // selects all Python files and drops the messages about those of another.
    const isOurs = (params: unknown) => {
      const about = params as
        | Partial<Record<"textDocument" | "notebookDocument", { uri: string }>>
        | undefined;
      const uri = (about?.textDocument ?? about?.notebookDocument)?.uri;
      return uri === undefined || owns(Uri.parse(uri));
    };
    super(
      "floplens",
      "FlopLens",
      {
        command: interpreter,
        args: [path.join(bundled, "serve.py")],
        options: { cwd: folder?.uri.fsPath ?? bundled },
      },
      {
        documentSelector: [
          ...SCHEMES.map((scheme) => ({ scheme, language: "python" })),
          { notebook: NOTEBOOK_TYPE, language: "python" },
        ],
        workspaceFolder: folder,
        initializationOptions: () => serverSettings(folder?.uri),
        initializationFailedHandler: () => false,
        outputChannel: log,
        // The server logs to standard error, which the library would show as errors.
        stdioOptions: { stdout: logLines, stderr: logLines },
        revealOutputChannelOn: RevealOutputChannelOn.Never,
        errorHandler: {
          error: () => ({ action: ErrorAction.Continue, handled: true }),
          closed: () => {
            onCrash();
            return { action: CloseAction.DoNotRestart, message: "The server stopped.", handled: true };
          },
        },
        middleware: {
          // Changes that are sent as whole texts do not pass through `sendNotification`.
          didChange: async (event, next) => (owns(event.document.uri) ? next(event) : undefined),
          sendRequest: async (type, params, token, next) =>
            isOurs(params) ? next(type, params, token) : (null as never),
          sendNotification: async (type, next, params) => (isOurs(params) ? next(type, params) : undefined),
        },
      },
    );
  }

  /** The library forces pop-ups for some failures. Here they go to the log and the status item. */
  override error(message: string, data?: unknown): void {
    super.error(message, data, false);
  }
}
