/** The debug configurations of launch.json that start a script, as commands. */
import path from "node:path";
import type { OfferedLaunch } from "./protocol";

interface Configuration {
  name?: string;
  program?: string;
  module?: string;
  args?: string | unknown[];
  cwd?: string;
  env?: Record<string, unknown>;
}

const quoted = (word: string) =>
  /^[\w@%+=:,./\\-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;

export function launchesIn(configurations: unknown[], script: string, folder: string): OfferedLaunch[] {
  const values: Record<string, string> = {
    workspaceFolder: folder,
    workspaceRoot: folder,
    file: script,
    fileDirname: path.dirname(script),
  };
  const filled = (text: unknown) =>
    String(text).replace(/\$\{(\w+)\}/g, (whole, name) => values[name] ?? whole);
  return (configurations as (Configuration | null)[]).flatMap((each) => {
    if (!each?.program && !each?.module) return [];
    const cwd = path.resolve(folder, filled(each.cwd ?? folder));
    const args = Array.isArray(each.args) ? each.args.map(filled) : [];
    const isScript = (word: string) => path.resolve(cwd, word) === script;
    const module = filled(each.module ?? "");
    const starts = each.program
      ? isScript(filled(each.program))
      : isScript(`${module.replaceAll(".", "/")}.py`);
    if (!starts && !args.some(isScript)) return [];
    const words = [
      ...Object.entries(each.env ?? {}).map(([name, value]) => `${name}=${filled(value)}`),
      ...(each.program ? [starts ? path.relative(cwd, script) : filled(each.program)] : ["-m", module]),
      ...args,
    ];
    const command = [...words.map(quoted), typeof each.args === "string" ? filled(each.args) : ""]
      .join(" ")
      .trim();
    const isPlain = starts && words.length === 1 && typeof each.args !== "string";
    return command.includes("${") || isPlain
      ? []
      : [{ command, cwd, origin: `launch.json: ${each.name ?? ""}` }];
  });
}
