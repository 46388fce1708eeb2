/** Tells the user of a failure. A fault of ours goes to the log, and its exception is not shown. */
import { type LogOutputChannel, window } from "vscode";
import { ResponseError } from "vscode-languageclient/node";
import { withoutLinks } from "./plainText";

const OUR_FAULT = "FlopLens could not finish this. Its log says why.";

/** What we throw for the user to read is a plain Error. */
export function explained(error: unknown, log: LogOutputChannel): string {
  log.error(error instanceof Error ? error : String(error));
  const isOurs = [ResponseError, TypeError, RangeError, ReferenceError].some((kind) => error instanceof kind);
  return error instanceof Error && !isOurs ? error.message : OUR_FAULT;
}

export async function report(error: unknown, log: LogOutputChannel): Promise<void> {
  const message = explained(error, log);
  const buttons = message === OUR_FAULT ? ["Show Log"] : [];
  if (await window.showErrorMessage(withoutLinks(message), ...buttons)) log.show();
}
