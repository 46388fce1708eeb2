import fs from "node:fs";
import os, { homedir } from "node:os";
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { expand, firstUsable, usualPlaces } from "../../extension/src/interpreter";

const folder = path.resolve("/project");
const variable = (name: string) => `\${${name}}`;

test.each([
  ["", ""],
  ["python3.12", "python3.12"],
  ["env/bin/python", path.join(folder, "env/bin/python")],
  [`${variable("workspaceFolder")}/env/python`, path.join(folder, "env/python")],
  [" ~/env/python ", path.join(homedir(), "env/python")],
  [`${variable("userHome")}/python`, path.join(homedir(), "python")],
])("the setting %j means %j", (setting, meant) => {
  expect(expand(setting, folder)).toBe(meant);
});

const scratch = fs.mkdtempSync(path.join(os.tmpdir(), "floplens places "));
afterAll(() => fs.rmSync(scratch, { recursive: true }));

function file(...parts: string[]): string {
  const made = path.join(scratch, ...parts);
  fs.mkdirSync(path.dirname(made), { recursive: true });
  fs.writeFileSync(made, "");
  return made;
}

test.each([
  ["linux", "venv", "bin/python"],
  ["darwin", "conda", "bin/python"],
  ["win32", "venv", "Scripts/python.exe"],
  ["win32", "conda", "python.exe"],
] as const)("on %s the folder of a %s means its %s", (platform, kind, inside) => {
  const name = `${platform} ${kind}`;
  const python = file(name, inside);
  const environment = path.join(scratch, name);
  for (const setting of [name, `./${name}/`, environment, `"${environment}"`, path.dirname(python), python])
    expect(expand(setting, scratch, platform)).toBe(python);
  expect(expand(environment, undefined, platform)).toBe(python);
});

test("a folder of the project's that is called python does not hide the one on PATH", () => {
  file("python", "setup.py");
  expect(expand("python", scratch)).toBe("python");
});

test("the folder's environment comes before the active one, and PATH last", async () => {
  const pythons = [".venv", "venv", "active"].map((name) => file("posix", name, "bin/python"));
  const env = { VIRTUAL_ENV: path.join(scratch, "posix", "active"), CONDA_PREFIX: "/absent" };
  expect(await usualPlaces(path.join(scratch, "posix"), env, "linux")).toEqual([
    ...pythons,
    "python3",
    "python",
  ]);
});

const [OLD, NEW] = ["C:\\Program Files\\Python310\\python.exe", "C:\\Users\\Zoë\\Python313\\python.exe"];

test.each([
  ` -V:3.13          ${NEW}\r\n -V:3.10 *        ${OLD}\r\n`,
  `Installed Pythons found by py Launcher for Windows\r\n -3.13-64       ${NEW}\r\n -3.10-64       ${OLD} *\r\n`,
])("on Windows the launcher's Pythons follow PATH, its default first", async (listing) => {
  expect(await usualPlaces(undefined, {}, "win32", async () => listing)).toEqual(["python", OLD, NEW, "py"]);
});

test("a launcher that is absent is no failure", async () => {
  const absent = () => Promise.reject(new Error("ENOENT"));
  expect(await usualPlaces(undefined, {}, "win32", absent)).toEqual(["python", "py"]);
});

const check = async (name: string) => ({
  path: name,
  exists: name !== "absent",
  versions: "",
  problem: name === "good" ? null : name,
});

test.each([
  [["absent", "no torch", "good"], null],
  [["absent", "no torch", "too old"], "no torch"],
  [["absent"], "FlopLens needs Python 3.10 or newer with torch, and found no Python."],
])("among %j the problem is %j", async (candidates, problem) => {
  expect((await firstUsable(candidates, check)).problem).toBe(problem);
});
