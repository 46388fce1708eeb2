import { expect, test } from "vitest";

export function trust(world) {
  test("nothing runs in Restricted Mode, and figures appear once the workspace is trusted", async () => {
    const { editor, project } = world;
    await editor.open(project.file("net.py"));
    await editor.restrictedMode.waitFor();

    await editor.openQuickInput(">FlopLens: Restart");
    await editor.quickInput.locator(".monaco-list-row").first().waitFor();
    expect(await editor.quickInput.getByRole("listbox").innerText()).not.toContain("FlopLens");
    expect([await editor.read("lenses"), await editor.read("status")]).toEqual([[], ""]);

    await editor.trustWorkspace();
    await editor.open(project.file("net.py"));
    await expect.poll(() => editor.lens("class Net")).toMatch(/params.*▶ Profile/);
  });
}
