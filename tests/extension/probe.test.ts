import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { check, judge } from "../../extension/src/probe";
import { inEnvironment, python, root } from "./paths";

const scripts = path.join(root, "extension", "python");
const scratch = fs.mkdtempSync(path.join(os.tmpdir(), "floplens probe "));
afterAll(() => fs.rmSync(scratch, { recursive: true }));

/** A real environment whose `torch` folder has these files. */
function environment(name: string, torch?: Record<string, string>): string {
  execFileSync(python, ["-m", "venv", "--without-pip", path.join(scratch, name)]);
  const interpreter = inEnvironment(path.join(scratch, name));
  const ask = ["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"];
  const folder = path.join(execFileSync(interpreter, ask, { encoding: "utf8" }).trim(), "torch");
  if (torch) fs.mkdirSync(folder);
  for (const [file, text] of Object.entries(torch ?? {})) fs.writeFileSync(path.join(folder, file), text);
  return interpreter;
}

const torchAt = (version: string) => ({
  "__init__.py": "raise SystemExit('torch was imported')",
  "version.py": `__all__ = ['__version__']\n__version__ = '${version}'\n`,
});

test("the project's own interpreter passes", async () => {
  expect(await check(python, scripts)).toMatchObject({
    problem: null,
    versions: expect.stringMatching(/^Python 3\.\d+\.\d+, torch 2\./),
  });
});

test("torch's version is read without importing torch", async () => {
  const { problem, versions } = await check(environment("new", torchAt("2.10.0a0+git1234")), scripts);
  expect([problem, versions.split(", ")[1]]).toEqual([null, "torch 2.10.0a0+git1234"]);
});

test("an old torch is named", async () => {
  const old = environment("old", torchAt("2.3.1+cu121"));
  expect((await check(old, scripts)).problem).toBe(
    `FlopLens needs torch 2.4 or newer, but ${old} has torch 2.3.1+cu121.`,
  );
});

test.each([
  ["no torch", undefined],
  ["the empty folder that an uninstall leaves", {}],
])("%s is a missing torch", async (name, torch) => {
  expect((await check(environment(name, torch), scripts)).problem).toMatch(
    /needs torch, which is not installed/,
  );
});

test("a path with nothing at it is told from a program that is no Python", async () => {
  expect(await check(path.join(scratch, "absent"), scripts)).toMatchObject({
    exists: false,
    problem: expect.stringContaining("no such program"),
  });
  expect((await check(scratch, scripts)).problem).toContain("a folder with no Python in it");
  expect(await check(process.execPath, scripts)).toMatchObject({
    exists: true,
    problem: expect.stringContaining("cannot run"),
  });
});

test.each([
  ["2.7.18", null, /is Python 2\.7\.18/],
  ["3.9.18", "2.4.0", /needs Python 3\.10 or newer/],
  ["3.10.0", "1.13.1", /has torch 1\.13\.1/],
])("Python %s with torch %s is refused", (version, torch, message) => {
  expect(judge("python", version, torch)).toMatch(message);
});

test.each([
  ["3.10.0", "2.4.0"],
  ["3.13.1", "3.0.0"],
  ["3.12.0", "unknown"],
])("Python %s with torch %s is accepted", (version, torch) => {
  expect(judge("python", version, torch)).toBeNull();
});
