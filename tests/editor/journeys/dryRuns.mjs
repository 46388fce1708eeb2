import { expect, test } from "vitest";

export function dryRuns(world) {
  const find = (selector, hasText) => world.editor.panel.locator(selector, { hasText });

  test("a dry run takes its arguments from a launch script, and shows in both files and the panel", async () => {
    const { editor, project } = world;
    await editor.open(project.file("train.py"));
    await editor.clickLens("Dry run", editor.page.locator(".quick-input-list", { hasText: "go.sh:1" }));
    await editor.pick("python train.py --batch 512 0");
    await editor.page.locator(".quick-input-message", { hasText: "It runs in" }).waitFor();
    await editor.press("Enter");
    await expect.poll(() => editor.lens("import sys")).toMatch(/Fits on H100: .* training step ~/);
    await expect.poll(() => editor.hint("loss = model")).toContain("% of time");
    await expect.poll(() => find(".verdict").innerText()).toContain("Fits on H100");

    await editor.showTab("What if");
    await editor.panel.getByRole("button", { name: "Largest batch" }).click();
    await expect
      .poll(() => find(".trials").allInnerTexts())
      .toEqual([expect.stringContaining("one more does not")]);

    await editor.openAt(project.file("trained.py"), "return self.fc");
    await expect.poll(() => editor.hint("return self.fc")).toContain("512×4096");
    await expect.poll(() => editor.lens("class Wide")).toContain("Training step of train.py");
    await editor.panel.getByRole("button", { name: "Clear" }).click();
    await expect.poll(() => editor.lens("class Wide")).not.toContain("Training step of");
  });

  test("its arguments are remembered, and a long one can be cancelled", async () => {
    const { editor, project } = world;
    await editor.open(project.file("train.py"));
    // VS Code first shows the lenses that the file had when it was last in view.
    await expect.poll(() => editor.lens("import sys")).toBe("▶ Dry run | Arguments…");
    await editor.command("FlopLens: Dry-Run This Script");
    await expect.poll(() => editor.lens("import sys")).toContain("Fits on H100");
    await expect.poll(() => editor.read("notifications")).toEqual([]);

    await editor.command("FlopLens: Change the Dry Run's Arguments");
    await editor.pick("Type the command");
    await editor.page.locator(".quick-input-message", { hasText: "It runs in" }).waitFor();
    await editor.press("Control+A");
    await editor.answer("train.py --batch 8 100");
    await editor.page
      .locator(".notification-list-item", { hasText: "Dry run" })
      .getByRole("button", { name: "Cancel" })
      .click();
    await expect.poll(() => editor.read("notifications")).toEqual([]);
    await expect.poll(() => editor.lens("import sys")).toMatch(/\(stale\).*▶ Dry run/);
    await editor.command("FlopLens: Clear the Dry Run");
  });
}
