import { expect, test } from "vitest";
import { count, quantity, share, size } from "../../../extension/panel/units.ts";
import { BATCH, macs, openNet, params, trainingMacs, weights } from "./net.mjs";

export function panel(world) {
  const find = (selector, hasText) => world.editor.panel.locator(selector, { hasText });
  const header = () => find("header").innerText();
  const totals = async () => (await find(".totals").allInnerTexts()).join();
  const labels = () => find(".row .label").allInnerTexts();
  const selected = () => find('.row[aria-selected="true"] .label').allInnerTexts();
  const cursor = () => world.editor.read("cursor");
  const pick = (label, value) => world.editor.panel.getByLabel(label, { exact: true }).selectOption(value);

  /** Gives its peak. */
  async function showNet(tab = "Layers") {
    await openNet(world);
    await world.editor.showPanel();
    await expect.poll(totals).toContain(macs());
    const [, peak] = /(\S+ \S+) peak/.exec(await totals());
    await world.editor.showTab(tab);
    return peak;
  }

  /** A chart takes the click, wherever in it the mark is. */
  const clickOn = (mark) => find(`.chart ${mark}`).first().click({ force: true });

  test("the summary has the totals, and the pickers change the figures", async () => {
    const { editor } = world;
    await showNet("Summary");
    expect(await totals()).toContain(params());
    expect(await header()).toMatch(/8×100.*given/s);
    expect(await find(".verdict").innerText()).toMatch(/fits/i);

    await editor.pickInPanel("Target", "rtx4090");
    await expect.poll(() => editor.lens("class Net")).toMatch(/on .*4090/);
    await editor.pickInPanel("Mode", "training");
    await expect.poll(totals).toContain(trainingMacs());

    await editor.showTab("Memory");
    const parameters = weights() + 200 + 3 * 1000 + 10;
    const part = async (name) => (await find(".parts tr", name).allInnerTexts()).join();
    await expect.poll(() => part("Optimizer state")).toMatch(/7\.5\d MiB/);
    await editor.pickInPanel("Optimizer", "sgd");
    await expect.poll(() => part("Optimizer state")).toBe("");
    await editor.pickInPanel("Precision", "bf16");
    await expect.poll(() => part("Weights")).toContain(size(2 * parameters).slice(0, 3));
    expect(editor.settings).toMatchObject({
      "floplens.target": "rtx4090",
      "floplens.train": true,
      "floplens.optimizer": "sgd",
      "floplens.precision": "bf16",
    });
  });

  test("the tree folds repeats, sorts and filters", async () => {
    const { editor } = world;
    await showNet();
    await editor.resizeSideBar(560);
    expect(await labels()).toEqual(["Net", "stem", "blocks", "0–2", "up", "down", "head"]);
    expect(await find(".row", "0–2").innerText()).toContain("×3");
    await expect
      .poll(() => find(".row", "down").locator('[data-metric="params"]').allInnerTexts())
      .toEqual([count(3 * (800 * 200 + 200))]);

    const heading = editor.panel.getByRole("button", { name: /^FLOPs/ });
    await heading.click();
    await expect.poll(async () => (await labels())[1]).toBe("blocks");
    await heading.click();
    await expect.poll(async () => (await labels())[1]).toBe("head");
    await heading.click();

    await editor.panel.getByLabel("Filter layers").fill("down");
    await expect.poll(labels).toEqual(["Net", "blocks", "0–2", "down"]);
    await editor.panel.getByLabel("Fold repeats").uncheck();
    await expect.poll(labels).toEqual(["Net", "blocks", "0", "down", "1", "down", "2", "down"]);
    await editor.panel.getByLabel("Fold repeats").check();
    await editor.panel.getByLabel("Filter layers").fill("");
    await editor.resizeSideBar(300);
  });

  test("clicks and keys reveal the source, and the cursor and the lenses select rows", async () => {
    const { editor, project } = world;
    await showNet();
    await find(".row", "stem").click();
    await expect.poll(cursor).toMatch(/^self.stem =/);

    await editor.press("ArrowDown", "ArrowLeft");
    await expect.poll(labels).toEqual(["Net", "stem", "blocks", "head"]);
    await editor.press("End", "Enter");
    await expect.poll(cursor).toMatch(/^self.head =/);

    await editor.openAt(project.file("net.py"), "self.down(hidden)");
    await expect.poll(selected).toEqual(["down"]);
    await editor.showTab("Summary");
    // VS Code drops a request for lenses when the editor loses the focus, and its remembered ones are no links.
    await editor.openAt(project.file("net.py"), "self.down(hidden)");
    await editor.clickLens(`${count(100 * 200 + 200)} params`, find('.row[aria-selected="true"]', "stem"));
  });

  test("the map, the roofline, the memory chart and the lines lead to the source", async () => {
    const { editor } = world;
    const tab = (name) => editor.showTab(name);
    const peak = await showNet("Map");
    await pick("Size by", "macs");
    await expect
      .poll(() => find(".cell", /^blocks/).innerText())
      .toContain(share(3 * 2 * 200 * 800, weights()));
    await find(".cell", /^down/).click();
    await expect.poll(cursor).toMatch(/^self.down =/);
    await find(".cell", "×3").dblclick();
    await expect.poll(() => find(".cell b").allInnerTexts()).toEqual(expect.not.arrayContaining(["blocks"]));

    await tab("Lines");
    await pick("Rank by", "macs");
    await expect
      .poll(() => find(".lines li").last().innerText())
      .toContain(`${quantity(BATCH * 200 * 10, "")} · 0.2% of MACs`);
    await find(".lines button").last().click();
    await expect.poll(cursor).toBe("return self.head(x)");

    await tab("Roofline");
    await clickOn('[aria-label="dot"] circle');
    await expect.poll(cursor).toMatch(/^self\.\w+ =/);

    await tab("Memory");
    await expect.poll(() => find(".chart").textContent()).toContain(`peak ${peak}`);
    await clickOn('[aria-label="dot"] circle');
    await expect.poll(cursor).toBe("hidden = torch.relu(self.up(x))");
  });

  test("remedies and a sweep come from further traces", async () => {
    const { editor } = world;
    const row = async (name) => (await find(".trials tr", name).allInnerTexts()).join();
    const peak = await showNet("What if");

    await editor.panel.getByRole("button", { name: "What would save memory or time?" }).click();
    // Half of 3.8 MiB, nearly all of which is weights.
    await expect.poll(() => row("All in bf16")).toMatch(/saves 1\.9\d MiB.*fits/s);

    await editor.panel.getByRole("button", { name: "Batch", exact: true }).click();
    await expect.poll(() => row(`batch ${BATCH}`)).toContain(peak);
    const points = await find('[aria-label="Sweep of the batch"] tbody tr').count();
    await expect.poll(() => find('.chart [aria-label="dot"] circle').count()).toBe(2 * points);

    await editor.panel.getByRole("button", { name: "Resolution" }).click();
    await expect.poll(() => find('[role="tabpanel"]').innerText()).toContain("no resolution to sweep");
    expect(await find(".answer h2").allInnerTexts()).toEqual([
      "Sweep of the resolution",
      "Sweep of the batch",
      "What would save memory or time?",
    ]);
  });

  test("a plan for several GPUs has its code, and arrives though the panel is hidden meanwhile", async () => {
    const { editor } = world;
    await showNet("What if");
    await editor.panel.getByRole("spinbutton", { name: "GPUs" }).fill("12");
    await editor.panel.getByRole("button", { name: "Plan", exact: true }).click();
    await expect
      .poll(() => find('[aria-label="Plan for 12 GPUs"] [role="alert"]').allInnerTexts())
      .toEqual([expect.stringContaining("nodes of 8")]);

    await editor.panel.getByRole("spinbutton", { name: "GPUs" }).fill("2");
    await editor.panel.getByRole("button", { name: "Plan", exact: true }).click();
    await editor.showTab("Layers");
    await editor.command("View: Show Explorer");
    await editor.showPanel("What if");
    await expect
      .poll(() => find(".plans pre").allInnerTexts())
      .toEqual([expect.stringContaining("--nproc-per-node 2")]);
    expect(await find(".plans").innerText()).toMatch(/fastest on 2 × H100.*DDP.*samples\/s/s);
  });

  test("the timeline zooms, and leads to an operator's line", async () => {
    const { editor } = world;
    const stretch = () => find(".questions .quiet").innerText();
    await showNet("Timeline");
    await expect
      .poll(() => find(".chart").allTextContents())
      .toEqual([expect.stringContaining("HostComputing")]);
    await clickOn('[aria-label="bar"] rect');
    await expect.poll(cursor).toBe("x = self.stem(x)");
    expect(await stretch()).not.toContain("from");
    await editor.panel.getByRole("button", { name: "Zoom in" }).click();
    await expect.poll(stretch).toContain("from");
  });

  test("the panel follows the cursor from model to model, and its picker chooses one", async () => {
    const { editor, project } = world;
    await editor.open(project.file("factories.py"));
    await expect.poll(() => editor.lens("def wide")).toContain("700 params");
    await editor.showPanel();
    await editor.openAt(project.file("factories.py"), "return Projection(70)");
    await expect.poll(totals).toContain("700 params");
    await pick("Model", "Projection");
    await expect.poll(totals).toContain("300 params");
  });

  test("ten thousand layers take only a screenful of rows", async () => {
    const { editor, project } = world;
    await editor.open(project.file("many.py"));
    await editor.showPanel("Layers");
    await expect.poll(labels).toContain("layers");
    await find(".row", "layers").click();
    await editor.press("ArrowRight");
    await expect
      .poll(() => find('[role="treegrid"]').getAttribute("aria-rowcount"))
      .toBe(String(1 + 2 + 10_000));
    await editor.press("End");
    await expect.poll(selected).toEqual(["9999"]);
    expect((await labels()).length).toBeLessThan(100);
  });

  test("markup in a layer's name and in an error stays text", async () => {
    const { editor, project } = world;
    const markup = "<img src=x><b>bold</b> [link](command:noSuchCommand) $(zap) =1+1";
    await editor.openAt(project.file("markup.py"), "return torch.relu");
    await editor.showPanel("Layers");
    await expect.poll(labels).toContain(markup);
    expect(await find(".layers img, .layers b, .layers a").count()).toBe(0);
    expect(await find('meta[http-equiv="Content-Security-Policy"]').getAttribute("content")).toMatch(
      /^default-src 'none'(?!.*unsafe)/,
    );

    await editor.openAt(project.file("markup.py"), "return torch.relu");
    await editor.replaceLine("raise ValueError(MARKUP)");
    await expect.poll(header).toContain(markup);
    expect(await find("header img, header a").count()).toBe(0);

    await editor.command("FlopLens: Profile This Module");
    await expect.poll(async () => (await editor.read("notifications")).join()).toContain(markup);
    expect(await editor.page.locator(".notification-list-item-message a").count()).toBe(0);
  });
}
