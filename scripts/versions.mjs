// `npm run versions -- oldest python3.10`: runs the Python tests with that interpreter, in an environment of
// its own under build/. `oldest` has the oldest libraries that FlopLens supports, and `newest` the latest.
import path from "node:path";
import { python, root, run } from "./setup.mjs";

const LIBRARIES = {
  oldest: ["torch==2.4.*", "torchvision==0.19.*", "transformers<5", "pygls==2.1.1", "rich==13.0.0"],
  newest: ["--upgrade", "torch", "torchvision", "transformers", "pygls", "rich"],
};
const FOR_TESTS = [
  "timm",
  "einops",
  "peft",
  "h5py",
  "lmdb",
  "pyarrow",
  "hypothesis",
  "markdown-it-py",
  "psutil",
  "pytest",
  "pytest-xdist",
];

const [name, interpreter, ...forPytest] = process.argv.slice(2);
if (!Object.hasOwn(LIBRARIES, name) || !interpreter) {
  console.error(`Usage: npm run versions -- ${Object.keys(LIBRARIES).join("|")} PYTHON [pytest's arguments]`);
  process.exit(2);
}

const folder = path.join(root, "build", "versions", name);
const own = path.join(folder, path.relative(path.join(root, ".venv"), python));
run(interpreter, ["-m", "venv", folder]);
run(own, ["-m", "pip", "install", "--quiet", ...LIBRARIES[name], ...FOR_TESTS, "--editable", "."]);
run(own, [
  "-c",
  "import sys, torch; print('Python', sys.version.split()[0], 'and torch', torch.__version__)",
]);
run(own, ["-m", "pytest", "-n", "2", ...forPytest]);
