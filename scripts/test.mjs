// `npm test`: every check but `windows`, which needs Wine. `npm test -- mypy editor` runs only the parts named.
import path from "node:path";
import { python, setUp, succeeds } from "./setup.mjs";

const py = (...args) => succeeds(python, ["-m", ...args]);
const node = (...args) => succeeds(process.execPath, args);
const vitest = (project) =>
  node("node_modules/vitest/vitest.mjs", "run", "--project", project, "--reporter=verbose");

// Each start of a worker takes seconds under Wine, so these are few, and are those that meet the system.
const ON_WINDOWS = {
  "tests/pool/test_reuse.py": [
    "(undone and (relu or MINE or note or SIGTERM or twice))",
    "(next_layer and True)",
    "removed_at_once",
  ],
  "tests/pool/test_faults.py": ["(sum and still)", "killing_the_host"],
  "tests/worker/test_harm.py": ["copy2", "rmtree"],
  "tests/lsp/test_editing.py": ["follow_the_buffer"],
  "tests/runs/test_commands.py": ["verdict_comes_first"],
};

const PARTS = {
  ruff: () => [py("ruff", "check"), py("ruff", "format", "--check")].every(Boolean),
  mypy: () => py("mypy"),
  layers: () => succeeds(path.join(path.dirname(python), "lint-imports"), ["--no-cache"]),
  biome: () => node("node_modules/@biomejs/biome/bin/biome", "check", "--error-on-warnings"),
  tsc: () => node("node_modules/typescript/bin/tsc"),
  pytest: () => py("pytest", "-n", "2", "-m", "not slow"),
  vitest: () => vitest("extension"),
  editor: () => node("scripts/package.mjs") && vitest("editor"),
  windows: () => {
    const chosen = ["-k", Object.values(ON_WINDOWS).flat().join(" or "), ...Object.keys(ON_WINDOWS)];
    return succeeds("scripts/wine-python", ["-m", "pytest", "-p", "no:cacheprovider", ...chosen]);
  },
};

const usual = Object.keys(PARTS).filter((name) => name !== "windows");
const asked = process.argv.length > 2 ? process.argv.slice(2) : usual;
const names = asked.flatMap((name) => (name === "all" ? Object.keys(PARTS) : name));
const unknown = names.find((name) => !Object.hasOwn(PARTS, name));
if (unknown) {
  console.error(`There is no part named ${unknown}. Choose from all, ${Object.keys(PARTS).join(", ")}.`);
  process.exit(2);
}

if (names.some((name) => name !== "windows")) setUp(); // that part has a Python of its own
const results = names.map((name) => {
  console.log(`\n=== ${name} ===`);
  const started = performance.now();
  const ok = PARTS[name]();
  return { name, ok, seconds: (performance.now() - started) / 1000 };
});

console.log();
for (const { name, ok, seconds } of results)
  console.log(`${name.padEnd(8)}${(ok ? "ok" : "FAILED").padEnd(8)}${seconds.toFixed(0).padStart(4)} s`);
process.exitCode = results.every(({ ok }) => ok) ? 0 : 1;
