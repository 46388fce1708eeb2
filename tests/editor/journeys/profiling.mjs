import fs from "node:fs";
import { expect, test } from "vitest";

const MEASURED = /^[\d.]+ (µs|ms|s)$/;

export function profiling(world) {
  const find = (selector, hasText) => world.editor.panel.locator(selector, { hasText });

  test("torchvision's resnet.py shows figures with no comment", async () => {
    const { editor, project } = world;
    await editor.openAt(project.resnet, "class ResNet(");
    await expect.poll(() => editor.lens("class ResNet(")).toMatch(/^1×3×224×224.*M params.*GMACs/);
  });

  test("resnet.py with a typed scenario: lenses, hints, a hover, and measured times", async () => {
    const { editor, project } = world;
    const installed = fs.readFileSync(project.resnet, "utf8");
    await editor.openAt(project.resnet, "class ResNet(");
    await editor.press("Enter", "ArrowUp");
    await editor.page.keyboard.type("# floplens: resnet50()(torch.randn(1, 3, 224, 224))");
    await expect
      .poll(() => editor.lens("class ResNet("))
      .toMatch(/^1×3×224×224 \| 25\.6M params.*4\.09 GMACs/);

    // The comment has moved the lines down by one.
    await editor.openAt(project.resnet, "x = self.conv1(x)");
    await expect.poll(() => editor.hint("x = self.conv1(x)")).toContain("1×64×112×112");
    await editor.openAt(project.resnet, "self.conv1 = nn.Conv2d(3,");
    await expect.poll(() => editor.lens("self.conv1 = nn.Conv2d(3,")).toContain("9.41K params");
    await editor.press("ArrowDown", "Home", ...Array(7).fill("ArrowRight"));
    // 64 × 112 × 112 outputs, each of 3 × 7 × 7 products.
    await expect.poll(() => editor.hover()).toMatch(/(?=.*DMA).*118 ?M/s);

    await editor.openAt(project.resnet, "class ResNet(");
    await editor.clickLens(
      "▶ Profile",
      editor.page.locator(".notification-list-item", { hasText: "Profiling" }),
    );
    await editor.showTab("Summary");
    await expect
      .poll(async () => (await find(".measurement").allInnerTexts()).join(), { timeout: 180_000 })
      .toMatch(/^Measured: /);
    expect(await find(".totals").innerText()).toMatch(/4\.09 GMACs.*[^~\d.][\d.]+ m?s measured on/s);
    expect(await find(".summary h2").first().innerText()).toContain("by time on CPU");
    await editor.showTab("Layers");
    for (const layer of ["conv1", "layer1"])
      expect(await find(".row", layer).first().locator('[data-metric="time"]').innerText()).toMatch(MEASURED);
    await expect.poll(() => editor.lens("class ResNet(")).toMatch(/\| [\d.]+ m?s measured on CPU/);
    expect(fs.readFileSync(project.resnet, "utf8")).toBe(installed);
  });

  test("a long profile can be cancelled, and the next one works", async () => {
    const { editor, project } = world;
    await editor.openAt(project.file("slow.py"), "for _ in");
    await expect.poll(() => editor.lens("class Slow")).toContain("TFLOPs");
    await editor.command("FlopLens: Profile This Module");
    await editor.page
      .locator(".notification-list-item", { hasText: "Profiling Slow" })
      .getByRole("button", { name: "Cancel" })
      .click();
    await expect.poll(() => editor.read("notifications")).toEqual([]);

    await editor.openAt(project.file("net.py"), "class Net");
    await expect.poll(() => find(".title").innerText()).toContain("Net");
    await editor.showTab("Summary");
    await editor.panel.getByRole("button", { name: "Profile" }).click();
    await expect.poll(async () => (await find(".measurement").allInnerTexts()).join()).toMatch(/^Measured: /);
  });
}
