/** Decides which Python a folder uses. */
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import path from "node:path";
import { promisify } from "node:util";
import { type Checked, OLDEST_PYTHON } from "./probe";

const LAUNCHER_TIMEOUT_MS = 5_000;

/** The Python of a virtual or conda environment, or of its folder of programs. Any other path stays. */
function pythonIn(folder: string, windows: boolean): string {
  const names = windows ? ["Scripts/python.exe", "python.exe"] : ["bin/python", "bin/python3", "python"];
  return names.map((name) => path.join(folder, name)).find(existsSync) ?? folder;
}

/** A bare name is left for PATH to find, unless it is that of an environment in the folder. */
export function expand(setting: string, folder: string | undefined, platform = process.platform): string {
  const expanded = setting
    .trim()
    .replace(/^"(.*)"$/, "$1") // as Explorer's "Copy as path" gives it
    .replace(/^~(?=[\\/])|\$\{userHome\}/, () => homedir())
    .replace(/\$\{workspaceFolder\}/, (variable) => folder ?? variable);
  if (!expanded || !(folder || path.isAbsolute(expanded))) return expanded;
  const place = path.resolve(folder ?? "", expanded);
  const python = pythonIn(place, platform === "win32");
  return python !== place || /[\\/]/.test(expanded) ? python : expanded;
}

/** What `py -0p` lists: the default first. The newer launchers mark it before the path, the older after. */
function listedByLauncher(output: string): string[] {
  const rows = output.split(/\r?\n/).sort((a, b) => Number(b.includes("*")) - Number(a.includes("*")));
  return rows.flatMap((row) => row.match(/(?:[a-z]:\\|\\\\).*\.exe/i) ?? []);
}

async function askLauncher(): Promise<string> {
  const options = { timeout: LAUNCHER_TIMEOUT_MS, windowsHide: true };
  return (await promisify(execFile)("py", ["-0p"], options)).stdout;
}

/** Where to look when nobody has chosen, the likeliest first. */
export async function usualPlaces(
  folder: string | undefined,
  env = process.env,
  platform = process.platform,
  launcher = askLauncher,
): Promise<string[]> {
  const windows = platform === "win32";
  const own = folder ? [".venv", "venv", ".conda"].map((name) => path.join(folder, name)) : [];
  const pythons = [...own, env.VIRTUAL_ENV, env.CONDA_PREFIX].flatMap((place) =>
    place && pythonIn(place, windows) !== place ? pythonIn(place, windows) : [],
  );
  // Python's installer for Windows leaves PATH as it is, and adds only the launcher.
  const others = windows
    ? ["python", ...listedByLauncher(await launcher().catch(() => "")), "py"]
    : ["python3", "python"];
  return [...new Set([...pythons, ...others])];
}

/** The first candidate that works; failing that, the first that exists, with its problem. */
export async function firstUsable(
  candidates: string[],
  check: (candidate: string) => Promise<Checked>,
): Promise<Checked> {
  let firstFound: Checked | undefined;
  for (const candidate of candidates) {
    const checked = await check(candidate);
    if (!checked.problem) return checked;
    if (checked.exists) firstFound ??= checked;
  }
  const problem = `FlopLens needs Python ${OLDEST_PYTHON} or newer with torch, and found no Python.`;
  return firstFound ?? { path: "", exists: false, versions: "", problem };
}
