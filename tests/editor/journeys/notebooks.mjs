import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";

const MODEL = `class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(100, WIDTH)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.body(x).relu()
        return self.head(x)`;
const CELLS = [
  "%pip install -q torch\nimport torch\nfrom torch import nn",
  "## The model",
  "WIDTH = 200",
  MODEL,
  "for half in",
  "%%time\nNet()(torch.randn(4, 100))",
].map((source) => ({
  cell_type: source.startsWith("#") ? "markdown" : "code",
  source,
  metadata: {},
  outputs: [],
}));

export function notebooks(world) {
  const line = (code) => world.editor.page.locator(".notebook-editor .view-line", { hasText: code }).first();
  const lensesOf = async () => (await world.editor.read("lenses")).map(({ text }) => text).join();

  async function open(file, cells = CELLS) {
    const { editor } = world;
    const metadata = { language_info: { name: "python" } };
    fs.writeFileSync(file, JSON.stringify({ cells, metadata, nbformat: 4, nbformat_minor: 4 }));
    await editor.retry(async () => {
      await editor.openQuickInput(file);
      await editor.quickInput.getByText(path.basename(file)).first().click({ timeout: 5000 });
      await line("WIDTH").waitFor({ timeout: 20_000 });
    });
  }

  test("cells have lenses, hints, hover, diagnostics and the panel, and follow an edit to another", async () => {
    const { editor, project } = world;
    await open(project.file("study.ipynb"));
    await expect.poll(() => editor.lens("class Net(")).toContain("4×100");
    await expect.poll(() => editor.hint("x = self.body")).toContain("4×200");

    await line("WIDTH = 200").click();
    await editor.replaceLine("WIDTH = 300");
    await expect.poll(() => editor.hint("x = self.body")).toContain("4×300");

    await line("self.head = ").click({ position: { x: 70, y: 8 } });
    await editor.replaceLine("self.head = nn.Linear(7, 10)");
    await expect.poll(() => editor.read("errors")).toEqual(["return self.head(x)"]);
    await editor.replaceLine("self.head = nn.Linear(WIDTH, 20)");
    await expect.poll(() => editor.read("errors")).toEqual([]);

    await editor.showPanel("Lines");
    await expect.poll(() => editor.panel.locator("body").innerText()).toMatch(/cell 4\s*:9/);
    await editor.panel.getByText("return self.head(x)").click();
    await expect.poll(() => editor.hover()).toMatch(/Shape\s4×20\b/);
  });

  test("the panel goes to a notebook that opens at a cell of text, and reveals a cell far down", async () => {
    const { editor, project } = world;
    await editor.openAt(project.file("net.py"), "class Net(");
    await editor.showPanel();
    await open(project.file("titled.ipynb"), [
      CELLS[1],
      ...CELLS.toSpliced(3, 0, ...Array(40).fill(CELLS[2])),
    ]);
    await expect.poll(() => editor.panel.locator("body").innerText()).toContain("4×100");
    await editor.panel.getByText("x = self.body(x)").click();
    await expect.poll(() => editor.hint("x = self.body")).toContain("4×200");
    expect(await editor.read("notifications")).toEqual([]);
  });

  test("a notebook has the interpreter of its kernel, and its folder's files keep theirs", async () => {
    const { editor, project } = world;
    const [file, plain] = [project.file("elsewhere.ipynb"), project.file("net.py")];
    fs.writeFileSync(`${file}.kernel`, project.withoutTorch);
    await open(file);
    await expect
      .poll(() => editor.read("notifications"))
      .toEqual([`FlopLens needs torch, which is not installed in ${project.withoutTorch}.`]);
    expect(await lensesOf()).toBe("");
    await editor.openAt(plain, "class Net(");
    await expect.poll(lensesOf).toContain("FLOPs");
  });
}
