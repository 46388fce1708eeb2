// A small screen, a narrow panel, the keyboard and every kind of theme.
import { afterAll, beforeAll, expect, test } from "vitest";
import { openNet } from "./net.mjs";

const TABS = ["Summary", "Layers", "Lines", "Memory", "Timeline", "Map", "Roofline", "What if"];

/** Runs in the panel. Gives what is too pale by WCAG's ratios, runs off the side, or overprints another label. */
function illegible(body) {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (...colours) => {
    for (const colour of colours) {
      paint.fillStyle = colour;
      paint.fillRect(0, 0, 1, 1);
    }
    const linear = [...paint.getImageData(0, 0, 1, 1).data].map((byte) =>
      byte <= 10 ? byte / 3295 : ((byte / 255 + 0.055) / 1.055) ** 2.4,
    );
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  };
  const theme = (name) => getComputedStyle(body).getPropertyValue(`--vscode-${name}-background`);
  const behind = (element) =>
    element
      ? [...behind(element.parentElement), getComputedStyle(element).backgroundColor]
      : [theme("sideBar") || theme("editor")];
  const contrast = (element, colour) => {
    const both = [luminance(...behind(element)), luminance(...behind(element), colour)];
    return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
  };
  const all = (selector) => [...body.querySelectorAll(selector)].filter((each) => each.checkVisibility());
  const texts = all('*:not([aria-disabled="true"])').filter(({ childNodes }) =>
    [...childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()),
  );
  const labels = all("svg text").map((each) => [each.textContent, each.getBoundingClientRect()]);
  const overlap = (a, b) =>
    a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  return [
    ...texts
      .filter((each) => contrast(each, getComputedStyle(each).color) < 4.5)
      .map((each) => `pale: ${each.textContent}`),
    ...all(".swatch")
      .filter((each) => contrast(each.parentElement, getComputedStyle(each).backgroundColor) < 3)
      .map((each) => `pale colour: ${each.parentElement.textContent}`),
    ...all('header, .tabs, [role="tabpanel"]')
      .filter((each) => each.scrollWidth > each.clientWidth)
      .map((each) => `too wide: ${each.textContent}`),
    ...labels.filter(([, box]) => box.left < 0 || box.right > innerWidth).map(([text]) => `cut: ${text}`),
    ...labels
      .filter(([, box], at) => labels.slice(0, at).some(([, other]) => overlap(box, other)))
      .map(([text]) => `overprinted: ${text}`),
  ];
}

export function laptop(world) {
  const find = (selector, hasText) => world.editor.panel.locator(selector, { hasText });
  const cursor = () => world.editor.read("cursor");
  let usual;
  beforeAll(async () => {
    usual = world.editor.page.viewportSize();
    await world.editor.page.setViewportSize({ width: 1280, height: 650 });
  });
  afterAll(async () => {
    await world.editor.resizeSideBar(300);
    await world.editor.page.setViewportSize(usual);
  });

  test("a line's cost shows however long it is, and the gutter still takes a breakpoint", async () => {
    const { editor } = world;
    await editor.configure({ "debug.allowBreakpointsEverywhere": true });
    await openNet(world, "hidden = torch.relu");
    await editor.replaceLine(`hidden = torch.relu(self.up(x))  # ${"a long remark ".repeat(12)}`);
    await editor.press("Home", "Home");
    const line = editor.page.locator(".view-line", { hasText: "torch.relu" });
    await expect
      .poll(async () => (await line.textContent()).replaceAll(/\s/g, " "))
      .toMatch(/self\.up\(x\)\) ?→ 8×800 · .* 49% of FLOPs.* # a long/);
    // Half of six characters, each about 8.4 pixels wide.
    await expect
      .poll(async () => (await editor.read("bars")).find(({ code }) => code.startsWith("hidden ="))?.width)
      .toBeCloseTo(25, -1);

    const [row, gutter] = [
      await line.boundingBox(),
      await editor.page.locator(".editor-instance .glyph-margin").boundingBox(),
    ];
    await editor.page.mouse.click(gutter.x + gutter.width / 2, row.y + row.height / 2);
    await editor.page.locator(".editor-instance .codicon-debug-breakpoint").waitFor();
    await editor.command("Remove All Breakpoints");
  });

  test("the panel opens on the verdict and the three costliest lines, under one row of tabs", async () => {
    const { editor } = world;
    await openNet(world);
    await editor.showPanel();
    await editor.resizeSideBar(200);
    await expect
      .poll(() => find(".costliest li").allInnerTexts())
      .toEqual(
        [/self\.up.*net\.py\s*:\d+.*49% of FLOPs/s, /self\.down.*49% of FLOPs/s, /self\.stem/].map((text) =>
          expect.stringMatching(text),
        ),
      );
    const [side, last] = [
      await editor.page.locator(".part.sidebar").boundingBox(),
      await find(".costliest li").last().boundingBox(),
    ];
    expect(last.y + last.height).toBeLessThan(side.y + side.height);
    expect((await find(".tabs").boundingBox()).height).toBeLessThan(32);
    await find(".costliest button").last().click();
    await expect.poll(cursor).toBe("x = self.stem(x)");
  });

  test.for(["Dark Modern", "Light Modern", "Default High Contrast", "Default High Contrast Light"])(
    "every tab is legible at 200 pixels in %s",
    async (theme) => {
      const { editor, project } = world;
      await editor.configure({ "workbench.colorTheme": theme, "floplens.train": true });
      await editor.open(project.file("guessed.py"));
      await editor.showPanel();
      await editor.resizeSideBar(200);
      await find("header", /guessed.*Training/s).waitFor();
      const kind = {
        Dark: "dark",
        Light: "light",
        Default: theme.endsWith("Light") ? "high-contrast-light" : "high-contrast",
      }[theme.split(" ")[0]];
      await find(`body[data-vscode-theme-kind="vscode-${kind}"]`).waitFor();
      for (const tab of TABS) {
        await editor.showTab(tab);
        if (tab === "What if") await editor.panel.getByRole("button", { name: "Batch", exact: true }).click();
        await find(`[aria-label="${tab}"] :is(.lines li, .row, .cell, svg)`).first().waitFor();
        expect([tab, await find("body").evaluate(illegible)]).toEqual([tab, []]);
      }
    },
  );

  test("the charts and the map work by keyboard", async () => {
    const { editor } = world;
    const told = () => find(".readout").innerText();
    const enter = async (tab, selector = ".chart") => {
      await editor.showTab(tab);
      await find(`[aria-label="${tab}"] :is(svg, .cell)`).first().waitFor();
      await find(selector).focus();
    };
    await openNet(world);
    await editor.showPanel();
    await enter("Memory");
    await editor.press("Enter");
    await expect.poll(cursor).toBe("hidden = torch.relu(self.up(x))");

    await enter("Timeline");
    await editor.press("ArrowDown", "End", "ArrowUp", "Home");
    await expect.poll(told).toContain("stem");
    await editor.press("End", "Enter");
    await expect.poll(cursor).toBe("return self.head(x)");

    await enter("Roofline");
    const first = await told();
    await editor.press("ArrowRight");
    await expect.poll(told).not.toBe(first);
    await editor.press("Enter");
    await expect.poll(cursor).toMatch(/^self\.\w+ =/);

    await openNet(world);
    await enter("Map", '.cell[tabindex="0"]');
    await find(".cell", /^blocks/).focus();
    for (const zoom of ["blocks", "0–2"]) {
      await editor.press("ArrowRight");
      await find("nav", zoom).waitFor();
    }
    await editor.press("ArrowDown");
    await find(".cell:focus", /^down/).waitFor();
    await editor.press("Enter");
    await expect.poll(cursor).toMatch(/^self.down =/);
  });

  test("a double click on Profile runs it once", async () => {
    const { editor, project } = world;
    await editor.open(project.file("slow.py"));
    await expect.poll(() => editor.lens("class Slow")).toContain("TFLOPs");
    await editor.showPanel();
    await find(".title", "Slow").getByRole("button", { name: "Profile" }).dblclick();
    await editor.page.locator(".notification-list-item", { hasText: "Profiling Slow: " }).waitFor();
    expect(await editor.read("notifications")).toHaveLength(1);
    await editor.page.locator(".notification-list-item").getByRole("button", { name: "Cancel" }).click();
    await expect.poll(() => editor.read("notifications")).toEqual([]);
  });
}
