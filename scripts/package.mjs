// Lays the extension out in build/extension and packs it as dist/floplens.vsix.
import fs from "node:fs";
import path from "node:path";
import { python, root, run, setUp, vsix, whenChanged } from "./setup.mjs";

setUp();
const { build } = await import("esbuild");
const { createVSIX } = await import("@vscode/vsce");

const stage = path.join(root, "build", "extension");

function copy(from, to) {
  const filter = (file) => !/^(\.|__pycache__$)|\.(so|pyd)$/.test(path.basename(file));
  fs.cpSync(path.join(root, from), path.join(stage, to), { recursive: true, filter });
}

function bundlePython() {
  const [requirements, libs] = ["extension/python/requirements.txt", "build/libs"];
  whenChanged(requirements, libs, () => {
    fs.rmSync(path.join(root, libs), { recursive: true, force: true });
    const pure = ["--platform=any", "--only-binary=:all:", "--python-version=3.10", "--no-compile"];
    const pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"];
    const pins = fs.readFileSync(path.join(root, requirements), "utf8").match(/^\w\S+/gm);
    const msgpack = pins.find((pin) => pin.startsWith("msgpack"));
    run(python, [...pip, ...pure, "--target", libs, ...pins.filter((pin) => pin !== msgpack)]);
    // msgpack has no pure wheel. Any of its wheels has the pure code, which runs where the compiled part is gone.
    run(python, [...pip, "--no-compile", "--target", libs, msgpack]);
  });
  copy(libs, "bundled/libs");
  copy("server/floplens", "bundled/server/floplens");
  for (const script of ["serve.py", "probe.py"]) copy(`extension/python/${script}`, `bundled/${script}`);
}

/** Returns the source files that went into the bundles. */
async function bundleScripts() {
  const shared = {
    absWorkingDir: root,
    outdir: path.join(stage, "dist"),
    bundle: true,
    minify: true,
    metafile: true,
  };
  const results = await Promise.all([
    build({
      ...shared,
      entryPoints: { extension: "extension/src/extension.ts" },
      platform: "node",
      target: "node20",
      external: ["vscode"],
    }),
    build({
      ...shared,
      entryPoints: [
        { in: "extension/panel/main.tsx", out: "panel" },
        { in: "extension/panel/panel.css", out: "panel" },
      ],
      target: "es2023",
    }),
  ]);
  return results
    .flatMap(({ metafile }) => Object.values(metafile.outputs))
    .flatMap((output) => Object.keys(output.inputs));
}

function writeLicences(sources) {
  const folders = new Set(sources.flatMap((file) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(file) ?? []));
  const notices = [...folders].sort().map((folder) => {
    const read = (name) => fs.readFileSync(path.join(root, folder, name), "utf8");
    const { name, version, license } = JSON.parse(read("package.json"));
    const file = fs.readdirSync(path.join(root, folder)).find((entry) => /^licen[cs]e/i.test(entry));
    return `${name} ${version}\n\n${file ? read(file).trim() : license}\n`;
  });
  fs.writeFileSync(path.join(stage, "dist", "LICENSES.txt"), notices.join(`\n${"-".repeat(80)}\n\n`));
}

function writeManifest() {
  const manifest = JSON.parse(fs.readFileSync(path.join(root, "package.json"), "utf8"));
  for (const key of ["scripts", "devDependencies", "private"]) delete manifest[key];
  manifest.files = ["dist", "bundled", "media", "samples"];
  fs.writeFileSync(path.join(stage, "package.json"), JSON.stringify(manifest, null, 2));
}

fs.rmSync(stage, { recursive: true, force: true });
bundlePython();
writeLicences(await bundleScripts());
copy("extension/media", "media");
copy("extension/README.md", "README.md");
copy("samples/transformer.py", "samples/transformer.py");
writeManifest();
fs.mkdirSync(path.dirname(vsix), { recursive: true });
await createVSIX({
  cwd: stage,
  packagePath: vsix,
  dependencies: false,
  allowMissingRepository: true,
  skipLicense: true,
});
