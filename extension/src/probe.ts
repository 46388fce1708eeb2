/** Checks an interpreter before the server starts on it, so that a wrong one gives one clear message. */
import { execFile } from "node:child_process";
import { existsSync, statSync } from "node:fs";
import path from "node:path";
import { promisify } from "node:util";

export const OLDEST_PYTHON = "3.10";
export const OLDEST_TORCH = "2.4";
const TIMEOUT_MS = 30_000;
/** The exit code of the `python` that Windows has in the place of one, which only points to its store. */
const STORE_STUB = 9009;

export interface Checked {
  path: string;
  /** False if there is no such program. */
  exists: boolean;
  /** "Python 3.11.7, torch 2.4.0", as far as it is known. */
  versions: string;
  problem: string | null;
}

/** A version that cannot be read is not older. */
function isOlder(version: string, oldest: string): boolean {
  const parts = (text: string) => text.split(".").map((part) => Number.parseInt(part, 10));
  const [major = Number.NaN, minor = Number.NaN] = parts(version);
  const [oldestMajor = 0, oldestMinor = 0] = parts(oldest);
  return major < oldestMajor || (major === oldestMajor && minor < oldestMinor);
}

export function judge(interpreter: string, python: string, torch: string | null): string | null {
  if (isOlder(python, OLDEST_PYTHON))
    return `FlopLens needs Python ${OLDEST_PYTHON} or newer, but ${interpreter} is Python ${python}.`;
  if (torch === null) return `FlopLens needs torch, which is not installed in ${interpreter}.`;
  if (isOlder(torch, OLDEST_TORCH))
    return `FlopLens needs torch ${OLDEST_TORCH} or newer, but ${interpreter} has torch ${torch}.`;
  return null;
}

/** `cwd` matters to version switchers such as pyenv, which choose a Python by the folder. */
export async function check(interpreter: string, bundled: string, cwd?: string): Promise<Checked> {
  try {
    const options = { cwd, timeout: TIMEOUT_MS, windowsHide: true };
    const { stdout } = await promisify(execFile)(interpreter, [path.join(bundled, "probe.py")], options);
    // A site customisation may print before the probe does.
    const { executable, python, torch } = JSON.parse(stdout.trim().split("\n").at(-1) ?? "");
    const versions = `Python ${python}, ${torch ? `torch ${torch}` : "no torch"}`;
    return { path: interpreter, exists: true, versions, problem: judge(executable, python, torch) };
  } catch (error) {
    const { code, killed, stderr } = error as { code?: unknown; killed?: boolean; stderr?: string };
    const exists = code !== "ENOENT" && code !== STORE_STUB;
    let reason = stderr?.trim().split("\n").at(-1) || "it does not answer as Python does";
    if (killed) reason = `it gave no answer in ${TIMEOUT_MS / 1000} s`;
    if (!exists) reason = "there is no such program";
    if (path.isAbsolute(interpreter) && existsSync(interpreter) && statSync(interpreter).isDirectory())
      reason = "it is a folder with no Python in it";
    return {
      path: interpreter,
      exists,
      versions: "",
      problem: `FlopLens cannot run ${interpreter}: ${reason}.`,
    };
  }
}
