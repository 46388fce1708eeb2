// The Python extension's environment API, as @vscode/python-extension declares it, over one file in each folder.
const fs = require("node:fs");
const { commands, EventEmitter, Uri, window, workspace } = require("vscode");

exports.activate = () => {
  const changed = new EventEmitter();
  const ofFolder = (resource) =>
    Uri.joinPath(workspace.getWorkspaceFolder(resource).uri, "selected-python").fsPath;
  // For a notebook the real one answers with its kernel's, which it has from the Jupyter extension.
  const fileOf = (resource) => [`${resource.fsPath}.kernel`].find(fs.existsSync) ?? ofFolder(resource);
  commands.registerCommand("python.setInterpreter", async () => {
    const resource = window.activeTextEditor.document.uri;
    const path = await window.showInputBox({ title: "Select Interpreter" });
    if (path === undefined) return;
    fs.writeFileSync(fileOf(resource), path);
    changed.fire({ id: path, path, resource });
  });
  return {
    environments: {
      onDidChangeActiveEnvironmentPath: changed.event,
      getActiveEnvironmentPath: (resource) => ({ path: fs.readFileSync(fileOf(resource), "utf8") }),
      resolveEnvironment: async ({ path }) => (path ? { executable: { uri: Uri.file(path) } } : undefined),
    },
  };
};
