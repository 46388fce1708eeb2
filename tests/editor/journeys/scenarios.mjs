import { expect, test } from "vitest";
import { quantity } from "../../../extension/panel/units.ts";

export function scenarios(world) {
  const choose = async (lens, item) => {
    const { editor } = world;
    await editor.clickLens(lens, editor.quickInput.getByText("Type an input"));
    await editor.pick(item);
  };

  test("a click on the input takes a shape, forgets it, and writes the comment", async () => {
    const { editor, project } = world;
    const lens = () => editor.lens("class Filter");
    await editor.open(project.file("guessed.py"));
    await expect.poll(lens).toMatch(/1×3×224×224.*guessed/);

    await choose("1×3×224×224", "Type an input");
    await editor.quickInput.getByText("to confirm").waitFor();
    await editor.answer("torch.randn(2,");
    await editor.quickInput.locator(".monaco-inputbox.error").waitFor();
    await editor.answer("2x3x10x10");
    await expect.poll(lens).toContain(quantity(2 * 10 * 10 * 3 * 8, "MACs"));

    await choose("2×3×10×10", "Search again");
    await expect.poll(lens).toMatch(/1×3×224×224.*guessed/);

    await choose("1×3×224×224", "Write as a comment");
    await expect
      .poll(async () => (await editor.read("code")).join("\n"))
      .toMatch(/# floplens: Filter\(.*224.*\)\nclass Filter/);
    await expect.poll(lens).toMatch(/1×3×224×224(?!.*guessed)/);
  });

  test("a found scenario links to its line, and the constructor can be typed and written down", async () => {
    const { editor, project } = world;
    const lens = () => editor.lens("class Sized");
    const comments = async () => (await editor.read("code")).filter((line) => line.startsWith("# floplens"));
    await editor.open(project.file("sized.py"));
    await expect.poll(lens).toMatch(/\(found\) \| 400 params/);
    await editor.showPanel();
    await editor.panel.getByTitle("fit.py:4").click();
    await editor.tabs.filter({ hasText: "fit.py" }).waitFor();
    await editor.command("View: Focus Active Editor Group");
    await expect.poll(() => editor.read("cursor")).toBe("model = Sized(width=40)");

    await editor.open(project.file("sized.py"));
    for (const width of [7, 9]) {
      await choose("5×10", "Type the constructor");
      await editor.quickInput.getByText("to confirm").waitFor();
      await editor.answer(`Sized(${width})`);
      await expect.poll(lens).toMatch(new RegExp(`${10 * width} params(?!.*stale)`));
      await choose("5×10", "Write as a comment");
      await expect.poll(comments).toEqual([`# floplens: Sized(${width})(torch.randn(5, 10))`]);
    }
    await choose("5×10", "Search again");
  });

  test("a click on the input offers the author's other scenarios", async () => {
    const { editor, project } = world;
    const lens = () => editor.lens("class Projection");
    await editor.open(project.file("factories.py"));
    await expect.poll(lens).toMatch(/[37]00 params/);
    const [factory, width] = (await lens()).includes("300 params") ? ["wide", 70] : ["narrow", 30];

    await choose(/^[\d×]+\s\(guessed\)$/, factory);
    await expect.poll(lens).toContain(`${10 * width} params`);
    await choose(/^[\d×]+\s\(guessed\)$/, "Search again");
    await expect.poll(lens).not.toContain(`${10 * width} params`);
  });
}
