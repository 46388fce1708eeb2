import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { vsix } from "../../../scripts/setup.mjs";
import { macs, openNet } from "./net.mjs";

export function interpreters(world) {
  const inOther = (name) => path.join(world.project.other, name);
  const netLenses = async () =>
    (await world.editor.read("lenses"))
      .filter(({ code }) => code?.startsWith("class Net"))
      .map(({ text }) => text)
      .join();

  async function log(text) {
    const logs = path.join(world.project.home, "vscode", "data", "logs");
    const files = fs.readdirSync(logs, { recursive: true }).filter((file) => file.endsWith("FlopLens.log"));
    return files
      .flatMap((file) => fs.readFileSync(path.join(logs, file), "utf8").split("\n"))
      .filter((line) => line.includes(text));
  }

  test("a folder without torch is told so once, and only when a file uses torch", async () => {
    const { editor, project } = world;
    const problem = `FlopLens needs torch, which is not installed in ${project.withoutTorch}.`;
    await editor.open(inOther("plain.py"));
    await expect.poll(() => log(problem)).not.toEqual([]);
    expect([await editor.read("notifications"), await editor.read("status")]).toEqual([[], ""]);

    await editor.open(inOther("other_net.py"));
    await expect.poll(() => editor.read("notifications")).toEqual([problem]);
    expect(await editor.read("lenses")).toEqual([]);

    // This environment has torch, but neither pygls nor FlopLens: those come from the .vsix.
    await editor.page.getByRole("button", { name: "Choose Interpreter" }).click();
    await editor.quickInput.getByText("Select Interpreter").waitFor();
    await editor.answer(project.withTorch);
    await expect.poll(netLenses).toContain(macs());
    expect(fs.statSync(vsix).size).toBeLessThan(3e6);
  });

  test("with two servers running, each file has the lenses of one", async () => {
    const { editor, project } = world;
    await editor.open(inOther("other_net.py"));
    await expect.poll(netLenses).toContain(macs());
    await editor.openAt(project.resnet, "class ResNet(");
    await expect.poll(() => editor.lens("class ResNet(")).toContain("Profile");
    expect((await editor.lens("class ResNet(")).match(/Profile/g)).toHaveLength(1);
    await openNet(world);
    expect((await netLenses()).match(/Profile/g)).toHaveLength(1);
  });

  test("the setting overrides the Python extension, and with neither the folder's .venv is found", async () => {
    const { editor, project } = world;
    const absent = inOther("absent/python");
    fs.mkdirSync(inOther(".vscode"));
    fs.writeFileSync(
      inOther(".vscode/settings.json"),
      JSON.stringify({ "floplens.interpreter": "absent/python" }),
    );
    await editor.open(inOther("other_net.py"));
    await expect
      .poll(() => editor.read("notifications"))
      .toEqual([`FlopLens cannot run ${absent}: there is no such program.`]);
    await expect.poll(netLenses).toBe("");

    project.select(project.other, "");
    fs.renameSync(path.dirname(path.dirname(project.withTorch)), inOther(".venv"));
    await editor.statusItem.click();
    await editor.pick("Follow the Python extension");
    await expect.poll(netLenses).toContain(macs());
    await expect.poll(() => log(`Starting for other with ${inOther(".venv/bin/python")}`)).toHaveLength(1);
  });

  test("a server that dies is replaced without a pop-up", async () => {
    const { editor } = world;
    await openNet(world, "self.head =");
    const starts = await log("The server for main is process");
    process.kill(Number(starts.at(-1).split(" ").at(-1)), "SIGKILL");
    await expect.poll(() => log("The server for main is process")).toHaveLength(starts.length + 1);
    await editor.replaceLine("self.head = nn.Linear(200, 5000)");
    await expect.poll(netLenses).toContain(macs(5000));
    expect(await editor.read("notifications")).toEqual([]);
  });

  test("Restart starts the server again, and the log says so", async () => {
    const { editor } = world;
    await openNet(world);
    const before = (await log("Starting for main")).length;
    await editor.command("FlopLens: Restart");
    await expect.poll(() => log("Starting for main")).toHaveLength(before + 1);
    await expect.poll(netLenses).toContain(macs());
    expect(await editor.read("notifications")).toEqual([]);

    await editor.command("FlopLens: Show Log");
    await expect
      .poll(() => editor.page.locator(".output-view .view-lines").innerText())
      .toMatch(/Starting\sfor/);
  });

  test("a file whose folder leaves the workspace goes to the remaining server, and runs only on command", async () => {
    const { editor, project } = world;
    await editor.open(inOther("other_net.py"));
    await expect.poll(netLenses).toContain(macs());
    fs.writeFileSync(project.workspace, JSON.stringify({ folders: [{ path: "main" }] }));
    await expect.poll(netLenses).toMatch(/^Count \(runs[^|]*\|\W+Profile$/);
    expect(await editor.read("notifications")).toEqual([]);
  });
}
