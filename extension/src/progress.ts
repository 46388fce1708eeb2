/** Shows a request's progress, with a button that cancels it. */
import { type CancellationToken, ProgressLocation, window } from "vscode";
import { fileOf } from "./notebooks";
import { withoutLinks } from "./plainText";
import type { Servers } from "./servers";

/** Gives undefined if the user cancels. */
export async function withProgress<T>(
  servers: Servers,
  about: string,
  title: string,
  request: (token: CancellationToken) => Promise<T | undefined>,
): Promise<T | undefined> {
  const options = { title: withoutLinks(title), location: ProgressLocation.Notification, cancellable: true };
  return window.withProgress(options, async (progress, token) => {
    let done = 0;
    const subscription = servers.onProgress(({ uri, message, fraction }) => {
      if (fileOf(uri) !== fileOf(about)) return;
      const step = Math.max(0, (fraction ?? 0) - done);
      done += step;
      // Without an increment the bar keeps moving, which suits the wait for the first result.
      progress.report({ message: withoutLinks(message), increment: done ? 100 * step : undefined });
    });
    try {
      const answer = await request(token);
      return token.isCancellationRequested ? undefined : answer;
    } catch (failure) {
      if (token.isCancellationRequested) return undefined;
      throw failure;
    } finally {
      subscription.dispose();
    }
  });
}
