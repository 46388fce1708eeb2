// Starts a real VS Code (code-server in headless Chromium) with the packaged extension installed.
import { execFileSync, spawn } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { chromium } from "playwright-core";
import { vsix } from "../../scripts/setup.mjs";
import { Editor, TIMEOUT_MS } from "./editor.mjs";

const QUIET_SETTINGS = {
  "workbench.startupEditor": "none",
  "workbench.tips.enabled": false,
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.colorTheme": "Dark Modern",
  "workbench.editor.enablePreview": false,
  "workbench.editor.useModal": "off",
  "workbench.welcomePage.walkthroughs.openOnInstall": false,
  "chat.disableAIFeatures": true,
  "extensions.ignoreRecommendations": true,
  "extensions.autoCheckUpdates": false,
  "extensions.autoUpdate": false,
  "telemetry.telemetryLevel": "off",
  "security.workspace.trust.startupPrompt": "never",
  "git.enabled": false,
  // The web build saves by default, which would rewrite an installed package's file.
  "files.autoSave": "off",
  "files.hotExit": "off",
  "editor.minimap.enabled": false,
  "[jsonc]": { "editor.autoClosingBrackets": "never", "editor.autoClosingQuotes": "never" },
  "editor.stickyScroll.enabled": false,
  "editor.quickSuggestions": { other: "off" },
};

function findProgram(variable, names) {
  const folders = (process.env.PATH ?? "").split(path.delimiter);
  return (process.env[variable] ? [process.env[variable]] : names)
    .flatMap((name) =>
      name.includes(path.sep) ? [path.resolve(name)] : folders.map((folder) => path.resolve(folder, name)),
    )
    .find((file) => fs.existsSync(file));
}

const codeServer = findProgram("CODE_SERVER", ["code-server"]);
const browserPath = findProgram("CHROMIUM", ["chromium", "chromium-browser", "google-chrome"]);

/** Instructions, if a program is absent. */
export const missingPrograms =
  codeServer && browserPath
    ? undefined
    : `The editor tests need code-server and Chromium, on PATH or named by CODE_SERVER and CHROMIUM (Linux or macOS):
  apt-get install chromium
  micromamba create -p DIR -c conda-forge code-server && export CODE_SERVER=DIR/bin/code-server`;

function originOf(server) {
  return new Promise((resolve, reject) => {
    let log = "";
    const fail = () => reject(new Error(`code-server did not start:\n${log}`));
    setTimeout(fail, TIMEOUT_MS).unref();
    server.once("exit", fail).once("error", reject);
    for (const stream of [server.stdout, server.stderr])
      stream.on("data", (chunk) => {
        log += chunk;
        const found = /listening on (http:\/\/127\.0\.0\.1:\d+)/.exec(log);
        if (found) resolve(found[1]);
      });
  });
}

/** Keeps all of VS Code's own files in `home`. `extensions` are folders to install beside FlopLens. */
export async function launch({
  home,
  workspace,
  trusted = true,
  settings = {},
  extensions = [],
  screen = {},
}) {
  if (missingPrograms) throw new Error(missingPrograms);
  const inHome = (...parts) => path.join(home, ...parts);
  const settingsFile = inHome("data", "User", "settings.json");
  fs.mkdirSync(path.dirname(settingsFile), { recursive: true });
  fs.writeFileSync(settingsFile, JSON.stringify({ ...QUIET_SETTINGS, ...settings }));
  fs.writeFileSync(inHome("config.yaml"), "auth: none\n");
  // conda's launcher splits its arguments at spaces, which the repository's path may have.
  fs.copyFileSync(vsix, inHome("floplens.vsix"));
  for (const folder of extensions)
    fs.cpSync(folder, inHome("extensions", path.basename(folder)), { recursive: true });

  const folders = [
    "--config",
    inHome("config.yaml"),
    "--user-data-dir",
    inHome("data"),
    "--extensions-dir",
    inHome("extensions"),
  ];
  const env = {
    ...process.env,
    // conda's launcher runs the first `node` on PATH.
    PATH: path.dirname(codeServer) + path.delimiter + process.env.PATH,
    XDG_DATA_HOME: inHome("xdg"),
    XDG_CACHE_HOME: inHome("cache"),
    EXTENSIONS_GALLERY: "{}",
  };
  // These would override the address, hand the call to an outer VS Code, or offer another interpreter.
  for (const name of ["PORT", "CODE_SERVER_HOST", "VSCODE_IPC_HOOK_CLI", "VIRTUAL_ENV", "CONDA_PREFIX"])
    delete env[name];

  let server;
  let browser;
  // The server leads its own process group, with the extension host and the language servers in it.
  const signal = (name) => {
    try {
      if (server) process.kill(-server.pid, name);
    } catch (error) {
      if (error.code !== "ESRCH") throw error;
    }
  };
  const kill = () => signal("SIGKILL");
  process.once("exit", kill);
  const close = async () => {
    await browser?.close();
    signal("SIGTERM");
    await sleep(500);
    kill();
    process.off("exit", kill);
  };

  try {
    execFileSync(codeServer, [...folders, "--install-extension", inHome("floplens.vsix")], {
      env,
      stdio: "pipe",
      timeout: TIMEOUT_MS,
    });
    const flags = [
      "--bind-addr",
      "127.0.0.1:0",
      "--auth",
      "none",
      "--disable-telemetry",
      "--disable-update-check",
      "--disable-proxy",
    ];
    if (trusted) flags.push("--disable-workspace-trust");
    server = spawn(codeServer, [...folders, ...flags], {
      env,
      detached: true,
      stdio: ["ignore", "pipe", "pipe"],
    });
    const origin = await originOf(server);
    browser = await chromium.launch({
      executablePath: browserPath,
      args: [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
      ],
    });
    const page = await browser.newPage({ viewport: { width: 1500, height: 950 }, ...screen });
    page.setDefaultTimeout(TIMEOUT_MS);
    const kind = workspace.endsWith(".code-workspace") ? "workspace" : "folder";
    await page.goto(`${origin}/?${kind}=${encodeURIComponent(workspace)}`);
    await page.locator(".explorer-folders-view .monaco-list-row").first().waitFor();
    return new Editor(page, settingsFile, close);
  } catch (error) {
    await close();
    throw error;
  }
}
