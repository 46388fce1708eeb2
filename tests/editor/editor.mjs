// What a user can do and see in the VS Code window.
import fs from "node:fs";
import path from "node:path";
import { isDeepStrictEqual } from "node:util";

export const TIMEOUT_MS = Number(process.env.EDITOR_TIMEOUT_MS ?? 90_000);

/** Runs in the page. Monaco renders only the visible lines, out of order, with non-breaking spaces. */
function readScreen() {
  const clean = (text) =>
    text
      .replace(/\u00a0/g, " ")
      .replace(/[\u200a\u200b]/g, "")
      .trim();
  const top = (element) => element.getBoundingClientRect().top;
  const all = (selector) =>
    [...document.querySelectorAll(selector)]
      .filter((element) => element.offsetHeight)
      .sort((a, b) => top(a) - top(b));
  // A notebook is drawn over its editor.
  const inEditors = (selector) => all(`:is(.editor-instance, .notebookOverlay) ${selector}`);
  const texts = (elements) => elements.map((element) => clean(element.textContent));
  const HINT = '[class*="dyn-rule-"]';
  const lines = inEditors(".view-lines > .view-line").map((element) => {
    const code = element.cloneNode(true);
    for (const hint of code.querySelectorAll(HINT)) hint.remove();
    const hint = clean([...element.querySelectorAll(HINT)].map((part) => part.textContent).join(""));
    return { top: top(element), code: clean(code.textContent), hint };
  });
  const codeAt = (element) => lines.find((line) => line.top >= top(element) - 2)?.code;
  const numbers = inEditors(".line-numbers");
  const bars = inEditors(".view-line")
    .flatMap((line) => [...line.querySelectorAll('[class*="TextEditorDecorationType"]')])
    .map((element) => {
      const [line, bar] = [element.closest(".view-line"), getComputedStyle(element, "::before")];
      const [red, , blue] = bar.backgroundColor.match(/\d+/g).map(Number);
      return {
        code: codeAt(line),
        width: Number.parseFloat(bar.width),
        isCostliest: red > blue,
      };
    })
    .filter(({ width }) => width);
  return {
    code: lines.map(({ code }) => code),
    lenses: inEditors(".codelens-decoration")
      .map((lens) => ({ code: codeAt(lens), text: clean(lens.textContent) }))
      .filter(({ text }) => text),
    hints: lines.filter(({ hint }) => hint).map(({ code, hint }) => ({ code, text: hint })),
    bars,
    marked: bars.filter(({ isCostliest }) => isCostliest).map(({ code }) => code),
    errors: inEditors(".squiggly-error").map(
      (squiggle) => lines.findLast((line) => line.top <= top(squiggle) + 2)?.code,
    ),
    cursor: numbers.filter((number) => number.matches(".active-line-number")).map(codeAt)[0],
    status: texts(all('.statusbar-item[id^="floplens"]')).join(),
    notifications: texts(all(".notification-list-item-message")),
  };
}

export class Editor {
  constructor(page, settingsFile, close) {
    Object.assign(this, { page, settingsFile, close });
    /** A webview's content sits two frames deep. */
    this.panel = page
      .frameLocator('iframe.webview[src*="extensionId=floplens.floplens"]')
      .frameLocator("#active-frame");
    this.restrictedMode = page.locator(".statusbar-item", { hasText: "Restricted Mode" });
    this.tabs = page.locator(".tabs-container .tab");
    this.quickInput = page.locator(".quick-input-widget");
    this.statusItem = page.locator('.statusbar-item[id^="floplens"]');
  }

  /** One part of the screen: code, lenses, hints, bars, marked, errors, cursor, status or notifications. */
  async read(part) {
    return (await this.page.evaluate(readScreen))[part];
  }

  /** The lens above the line that starts with `code`. */
  async lens(code) {
    return (await this.read("lenses")).find((lens) => lens.code?.startsWith(code))?.text ?? "";
  }

  async hint(code) {
    return (await this.read("hints")).find((hint) => hint.code.startsWith(code))?.text ?? "";
  }

  /** Lenses are drawn anew whenever figures arrive, which can swallow a click, so this clicks until `effect` shows. */
  clickLens(text, effect) {
    const link = this.page
      .locator(".editor-instance .codelens-decoration a:visible")
      .filter({ hasText: text })
      .first();
    return this.retry(async () => {
      await this.page.waitForTimeout(600); // VS Code renews a lens's command some time after it scrolls into view
      await link.click({ timeout: 5000 });
      await effect.waitFor({ timeout: 10_000 });
    });
  }

  /** An open palette does not pick up commands that arrive later, so it is reopened until the row is there. */
  command(title) {
    return this.retry(async () => {
      await this.openQuickInput(`>${title}`);
      await this.quickInput.locator(".monaco-list-row", { hasText: title }).first().click({ timeout: 3000 });
    });
  }

  pick(label) {
    return this.quickInput.locator(".monaco-list-row", { hasText: label }).first().click();
  }

  async answer(text) {
    await this.quickInput.locator(".quick-input-box input").fill(text);
    await this.page.keyboard.press("Enter");
  }

  async open(file, line = 1) {
    const name = path.basename(file);
    await this.retry(async () => {
      await this.openQuickInput(`${file}:${line}`);
      await this.quickInput.locator(".monaco-list-row", { hasText: name }).first().click({ timeout: 5000 });
      await this.page
        .locator(`.editor-instance .monaco-editor.focused[data-uri$="${file}"]`)
        .waitFor({ timeout: 5000 });
    });
  }

  /** Puts the cursor on the first line of the file on disk that has `code`. */
  openAt(file, code) {
    const line = fs
      .readFileSync(file, "utf8")
      .split("\n")
      .findIndex((text) => text.includes(code));
    if (line < 0) throw new Error(`${file} has no line with ${code}`);
    return this.open(file, line + 1);
  }

  async press(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
  }

  /** Replaces the cursor's line, but for its indentation. */
  async replaceLine(code) {
    await this.press("End", "Shift+Home");
    await this.page.keyboard.insertText(code);
  }

  async hover() {
    await this.command("Show or Focus Hover");
    const hover = this.page
      .locator(".editor-instance .monaco-hover:visible, .notebookOverlay .monaco-hover:visible")
      .first();
    return hover.innerText({ timeout: 3000 }).catch(() => "");
  }

  async trustWorkspace() {
    if (!(await this.restrictedMode.count())) return;
    await this.command("Workspaces: Manage Workspace Trust");
    await this.page
      .locator(".workspace-trust-editor .monaco-button", { hasText: /^Trust/ })
      .first()
      .click();
    await this.restrictedMode.waitFor({ state: "detached" });
  }

  async showPanel(tab = "Summary") {
    await this.command("FlopLens: Show Panel");
    await this.showTab(tab);
  }

  /** Those for which the panel has no room are in a picker. */
  async showTab(name) {
    await this.panel.getByRole("tab", { name: "Summary" }).waitFor();
    const tab = this.panel.getByRole("tab", { name });
    if (await tab.count()) await tab.click();
    else await this.panel.getByLabel("More tabs").selectOption(name);
  }

  /** Target, Precision, Mode or Optimizer. */
  async pickInPanel(label, value) {
    const folded = this.panel.locator(".conditions:not([open]) summary");
    if (await folded.count()) await folded.click();
    await this.panel.getByLabel(label, { exact: true }).selectOption(value);
  }

  async resizeSideBar(width) {
    const box = await this.page.locator(".part.sidebar").boundingBox();
    const y = box.y + 15;
    await this.page.mouse.move(box.x + box.width, y);
    await this.page.mouse.down();
    await this.page.mouse.move(box.x + width, y, { steps: 4 });
    await this.page.mouse.up();
  }

  get settings() {
    return JSON.parse(fs.readFileSync(this.settingsFile, "utf8"));
  }

  configure(changes) {
    return this.writeSettings({ ...this.settings, ...changes });
  }

  /** Closes every file without saving it, and puts the user's settings back. */
  async reset(settings) {
    while (await this.tabs.count()) await this.closeFile();
    if (!isDeepStrictEqual(settings, this.settings)) await this.writeSettings(settings);
    if ((await this.read("notifications")).length)
      await this.command("Notifications: Clear All Notifications");
  }

  async closeFile() {
    const last = this.tabs.nth((await this.tabs.count()) - 1);
    await this.command("View: Revert and Close Editor");
    await last.waitFor({ state: "detached" });
  }

  /** code-server does not watch the user's settings on disk, so they are edited in the window. */
  async writeSettings(settings) {
    await this.command("Preferences: Open User Settings (JSON)");
    await this.page.locator('.monaco-editor.focused[data-uri$="/User/settings.json"]').waitFor();
    await this.press("ControlOrMeta+a", "Delete");
    await this.page.keyboard.insertText(JSON.stringify(settings));
    const unsaved = this.page.locator(".tab.active.dirty");
    await unsaved.waitFor();
    await this.press("ControlOrMeta+s");
    await unsaved.waitFor({ state: "detached" });
    await this.closeFile();
  }

  async openQuickInput(text) {
    // Keys that go to a webview reach the workbench late, so the focus leaves it first.
    await this.page.evaluate(
      () => document.activeElement?.matches("iframe") && document.activeElement.blur(),
    );
    await this.press("Escape", "F1");
    await this.quickInput.locator(".quick-input-box input").fill(text, { timeout: 3000 });
  }

  async retry(action) {
    for (const end = Date.now() + TIMEOUT_MS; ; ) {
      try {
        return await action();
      } catch (error) {
        if (error.name !== "TimeoutError" || Date.now() > end) throw error;
      }
    }
  }
}
