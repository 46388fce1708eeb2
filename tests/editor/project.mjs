// Lays out the two-folder workspace of the editor tests, and the interpreters that they choose among.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { python, root } from "../../scripts/setup.mjs";

/** What the .vsix has to bring itself, or do without. */
const NOT_THE_USERS =
  /floplens|^(pygls|lsprotocol|c?attrs?|rich|msgpack|tomli|exceptiongroup|pathspec|platformdirs)\b/;

const packagesOf = (interpreter) =>
  execFileSync(interpreter, ["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"], {
    encoding: "utf8",
  }).trim();

function emptyEnvironment(folder) {
  execFileSync(python, ["-m", "venv", "--without-pip", folder]);
  return path.join(folder, "bin", "python");
}

export function createProject() {
  const home = fs.realpathSync(fs.mkdtempSync(path.join(os.tmpdir(), "floplens-")));
  const [main, other] = ["main", "other"].map((name) => path.join(home, "project", name));
  fs.cpSync(path.join(root, "tests", "editor", "fixtures"), main, { recursive: true });
  fs.mkdirSync(other);
  fs.copyFileSync(path.join(main, "net.py"), path.join(other, "other_net.py"));
  fs.writeFileSync(path.join(other, "plain.py"), 'print("no model here")\n');
  const workspace = path.join(home, "project", "project.code-workspace");
  fs.writeFileSync(workspace, JSON.stringify({ folders: [{ path: "main" }, { path: "other" }] }));

  const find = "import importlib.util; print(importlib.util.find_spec('torch').origin)";
  const packages = path.join(execFileSync(python, ["-c", find], { encoding: "utf8" }).trim(), "..", "..");
  const withoutTorch = emptyEnvironment(path.join(home, "without-torch"));
  const withTorch = emptyEnvironment(path.join(home, "with-torch"));
  const linked = packagesOf(withTorch);
  for (const name of fs.readdirSync(packages))
    if (!NOT_THE_USERS.test(name)) fs.symlinkSync(path.join(packages, name), path.join(linked, name));

  // The stand-in for the Python extension reads its selection from this file in each folder.
  const select = (folder, interpreter) => fs.writeFileSync(path.join(folder, "selected-python"), interpreter);
  select(main, python);
  select(other, withoutTorch);

  return {
    home,
    workspace,
    main,
    other,
    withTorch,
    withoutTorch,
    select,
    file: (name) => path.join(main, name),
    resnet: path.join(packages, "torchvision", "models", "resnet.py"),
    remove: () => fs.rmSync(home, { recursive: true, force: true, maxRetries: 5 }),
  };
}
