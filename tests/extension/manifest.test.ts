import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { OLDEST_PYTHON, OLDEST_TORCH } from "../../extension/src/probe";
import manifest from "../../package.json";
import { python, root } from "./paths";

const IN_PYTHON = `
import json
from floplens.config.options import ADVICE, OPTIMIZERS
from floplens.source.scenario import PRECISIONS
from floplens.version import OLDEST_PYTHON, OLDEST_TORCH, __version__
print(json.dumps([__version__, "%d.%d" % OLDEST_PYTHON, "%d.%d" % OLDEST_TORCH, ["", *PRECISIONS], OPTIMIZERS, ADVICE]))
`;

test("the extension and the server agree on versions and choices", () => {
  const settings = manifest.contributes.configuration.properties;
  expect([
    manifest.version,
    OLDEST_PYTHON,
    OLDEST_TORCH,
    settings["floplens.precision"].enum,
    settings["floplens.optimizer"].enum,
    Object.keys(settings["floplens.advice"].properties),
  ]).toEqual(JSON.parse(execFileSync(python, ["-c", IN_PYTHON], { encoding: "utf8" })));
});

test("the manual names every command", () => {
  const manual = fs.readFileSync(path.join(root, "docs", "editor.md"), "utf8");
  expect(manifest.contributes.commands.filter(({ title }) => !manual.includes(title))).toEqual([]);
});
