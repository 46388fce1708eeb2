// Retakes the pictures in docs/images from a real VS Code.
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { python, root, run } from "./setup.mjs";

run(process.execPath, ["scripts/package.mjs"]);
const { launch } = await import("../tests/editor/launch.mjs");

const home = fs.mkdtempSync(path.join(os.tmpdir(), "floplens-"));
const workspace = path.join(home, "samples");
const sample = path.join(workspace, "transformer.py");
fs.cpSync(path.join(root, "samples"), workspace, { recursive: true });
// A remote window, which code-server's is, takes no interpreter from the local user's settings.
fs.mkdirSync(path.join(workspace, ".vscode"), { recursive: true });
fs.writeFileSync(
  path.join(workspace, ".vscode", "settings.json"),
  JSON.stringify({ "floplens.interpreter": python }),
);

const editor = await launch({
  home,
  workspace,
  settings: { "floplens.target": "h100" },
  screen: { viewport: { width: 1280, height: 800 }, deviceScaleFactor: 1.5 },
});

async function take(name, subject) {
  await editor.page.mouse.move(0, 0);
  // Lenses and hints arrive a moment after the figures.
  await sleep(3000);
  await subject.screenshot({ path: path.join(root, "docs", "images", `${name}.png`) });
}

try {
  await editor.open(sample);
  await editor.showPanel();
  await editor.resizeSideBar(320);
  await editor.page.locator(".codelens-decoration", { hasText: "GFLOPs" }).first().waitFor();
  // This line comes to the middle, with the class's lens still in view.
  await editor.openAt(sample, "places = ");
  await take("editor", editor.page);

  await editor.statusItem.click();
  await editor.panel.getByText("One training step").waitFor();
  for (const tab of ["Map", "Roofline", "Memory"]) {
    await editor.showTab(tab);
    await take(tab.toLowerCase(), editor.page.locator(".part.sidebar"));
  }

  await editor.open(path.join(workspace, "qlora", "train.py"));
  await editor.command("FlopLens: Dry-Run This Script");
  await editor.page.locator(".quick-input-message", { hasText: "It runs in" }).waitFor();
  await editor.answer("qlora/train.py --batch 4");
  await editor.panel.locator("header", { hasText: "qlora/train.py" }).waitFor({ timeout: 120_000 });
  await editor.showTab("Summary");
  await editor.page.locator(".codelens-decoration", { hasText: "Fits on" }).first().waitFor();
  await take("dry-run", editor.page);

  await editor.open(path.join(workspace, "sharded.py"));
  await editor.command("FlopLens: Dry-Run This Script");
  await editor.page.locator(".quick-input-message", { hasText: "It runs in" }).waitFor();
  await editor.answer("torchrun --nproc-per-node 8 sharded.py");
  await editor.panel.getByText("sharded.py").first().waitFor({ timeout: 120_000 });
  await editor.showTab("Timeline");
  await take("timeline", editor.page);
} finally {
  await editor.close();
  fs.rmSync(home, { recursive: true, force: true, maxRetries: 5 });
}
