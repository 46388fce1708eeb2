// The packaged extension in a real VS Code. The journeys share one window and run in this order.
import path from "node:path";
import { afterAll, afterEach, beforeAll, describe } from "vitest";
import { root } from "../../scripts/setup.mjs";
import { changes } from "./journeys/changes.mjs";
import { dryRuns } from "./journeys/dryRuns.mjs";
import { editing } from "./journeys/editing.mjs";
import { interpreters } from "./journeys/interpreters.mjs";
import { laptop } from "./journeys/laptop.mjs";
import { notebooks } from "./journeys/notebooks.mjs";
import { panel } from "./journeys/panel.mjs";
import { profiling } from "./journeys/profiling.mjs";
import { scenarios } from "./journeys/scenarios.mjs";
import { trust } from "./journeys/trust.mjs";
import { launch, missingPrograms } from "./launch.mjs";
import { createProject } from "./project.mjs";

const isSkipped = missingPrograms && !process.env.CI;
if (isSkipped) process.stderr.write(`Skipped. ${missingPrograms}\n`);

describe.skipIf(isSkipped)("VS Code", () => {
  const world = {};

  beforeAll(async () => {
    world.project = createProject();
    world.editor = await launch({
      home: path.join(world.project.home, "vscode"),
      workspace: world.project.workspace,
      trusted: false,
      extensions: [path.join(import.meta.dirname, "python-stand-in")],
      settings: {
        "floplens.target": "h100",
        "floplens.device": "cpu",
        "floplens.timeout": 120,
        // MACs are plain arithmetic.
        "floplens.metrics": ["params", "flops", "macs", "memory", "time"],
      },
    });
    await world.editor.restrictedMode.waitFor();
    world.settings = world.editor.settings;
  });

  afterEach(async ({ task }) => {
    const { editor, settings } = world;
    if (task.result.state === "fail")
      await editor.page.screenshot({
        path: path.join(root, "build", "failures", `${task.name.replace(/\W+/g, "-")}.png`),
      });
    await editor.reset(settings);
  });

  afterAll(async () => {
    await world.editor?.close();
    world.project?.remove();
  });

  describe("trust", () => trust(world));
  for (const journeys of [
    editing,
    changes,
    scenarios,
    panel,
    laptop,
    profiling,
    dryRuns,
    notebooks,
    interpreters,
  ])
    describe(journeys.name, () => {
      // So that any group can be run by itself.
      beforeAll(() => world.editor.trustWorkspace());
      journeys(world);
    });
});
