import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { expect, test } from "vitest";
import { BATCH, openNet, weights } from "./net.mjs";

export function changes(world) {
  test("lenses and the panel show the difference from HEAD, until a commit takes it in", async () => {
    const { editor, project } = world;
    const file = project.file("tracked.py");
    const git = (...args) =>
      execFileSync("git", ["-c", "user.name=test", "-c", "user.email=test@example.invalid", ...args], {
        cwd: project.main,
      });
    fs.copyFileSync(project.file("net.py"), file);
    git("init", "--quiet");
    git("add", "tracked.py");
    git("commit", "--quiet", "--message=first");

    await editor.openAt(file, "self.head =");
    await editor.replaceLine("self.head = nn.Linear(200, 20)");
    await expect.poll(() => editor.lens("self.head")).toContain("4.02K params (+100%)");
    expect(await editor.lens("class Net")).toContain("params (+0.2%)");
    expect(await editor.lens("self.stem")).not.toContain("(+");
    await editor.press("ControlOrMeta+s");
    await editor.showPanel();
    await editor.panel.getByText("1 change since HEAD").click();
    await editor.panel.getByText("head changed: Linear 200→20, was Linear 200→10").waitFor();
    await editor.showTab("Layers");
    await editor.panel.getByRole("row", { name: /head \+100%/ }).waitFor();

    git("commit", "--quiet", "--all", "--message=second");
    await expect.poll(() => editor.lens("self.head")).toMatch(/4.02K params \|/);
  });

  test("a pinned baseline is compared with until it is unpinned", async () => {
    const { editor } = world;
    await openNet(world, "self.head =");
    await editor.showPanel();
    await editor.command("FlopLens: Pin as Baseline");
    await editor.panel.getByText("A baseline is pinned").waitFor();
    await editor.openAt(world.project.file("net.py"), "self.head =");
    await editor.replaceLine("self.head = nn.Linear(200, 5)");
    await expect.poll(() => editor.lens("self.head")).toContain("params (−50%)");
    await editor.panel.getByRole("button", { name: "Unpin" }).click();
    await expect.poll(() => editor.lens("self.head")).toMatch(/1.00K params \|/);
  });

  test("advice shows in the hover and the panel, and can be switched off", async () => {
    const { editor, project } = world;
    await openNet(world, "self.head =");
    await editor.replaceLine("self.head, self.spare = nn.Linear(200, 10), nn.Linear(9, 10)");
    await expect.poll(() => editor.hover()).toContain("Removing it saves 100 params");
    await editor.showPanel();
    const advice = editor.panel.getByText("1 piece of advice");
    await advice.waitFor();
    await editor.configure({ "floplens.advice": { "unused-parameters": false } });
    await editor.open(project.file("net.py"));
    await editor.panel.getByRole("tab", { name: "Summary" }).waitFor();
    await advice.waitFor({ state: "detached" });
  });

  test("Export saves the figures where the user says", async () => {
    const { editor, project } = world;
    await openNet(world);
    await editor.command("FlopLens: Export…");
    await editor.pick("JSON");
    await editor.quickInput.getByRole("button", { name: "OK" }).waitFor();
    await expect.poll(() => editor.quickInput.locator("input").last().inputValue()).toContain("Net.floplens");
    await editor.press("Enter");
    const saved = () => JSON.parse(fs.readFileSync(project.file("Net.floplens.json"), "utf8"));
    await expect.poll(() => saved().models[0].total.macs).toBe(BATCH * weights());
  });

  test("Export takes the panel's model, wherever the cursor is", async () => {
    const { editor, project } = world;
    await editor.openAt(project.file("factories.py"), "class Projection");
    await expect.poll(() => editor.lens("def wide")).toContain("700 params");
    await editor.showPanel();
    await editor.panel.getByLabel("Model").selectOption("wide");
    await editor.panel.getByLabel("Totals").getByText("700").first().waitFor();
    await editor.command("FlopLens: Export…");
    await editor.pick("JSON");
    await editor.quickInput.getByRole("button", { name: "OK" }).waitFor();
    await expect
      .poll(() => editor.quickInput.locator("input").last().inputValue())
      .toContain("wide.floplens");
    await editor.press("Escape");
  });
}
