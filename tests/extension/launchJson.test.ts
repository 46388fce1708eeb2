import path from "node:path";
import { expect, test } from "vitest";
import { launchesIn } from "../../extension/src/launchJson";

const folder = path.resolve("project");
const script = path.join(folder, "train.py");
const variable = (name: string) => `\${${name}}`;

test.each([
  [{ program: variable("file"), args: ["--name", "a b"], env: { SEED: 1 } }, "SEED=1 train.py --name 'a b'"],
  [{ program: `${variable("workspaceFolder")}/train.py`, args: "--batch 8" }, "train.py --batch 8"],
  [{ module: "train", args: ["x=1"] }, "-m train x=1"],
  [
    { module: "torch.distributed.run", args: ["--nnodes=2", "train.py"] },
    "-m torch.distributed.run --nnodes=2 train.py",
  ],
  [{ program: "other.py", args: ["--batch", "8"] }, undefined],
  [{ program: variable("file") }, undefined],
  [{ program: "train.py", args: variable("command:pickArgs") }, undefined],
  [null, undefined],
])("launch.json's %j offers %s", (configuration, command) => {
  expect(launchesIn([configuration], script, folder)[0]?.command).toBe(command);
});
