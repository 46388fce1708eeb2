/** What a click on the input offers: type a shape or the constructor, take another scenario, search again, or write a comment. */
import { Position, type QuickPickItem, QuickPickItemKind, Range, Uri, window } from "vscode";
import type { FolderServer } from "./folderServer";
import { withoutIcons, withoutLinks } from "./plainText";
import type { Scenarios } from "./protocol";

const INPUT_PROMPT = "A shape such as 1x3x224x224, or Python arguments such as torch.randn(8, 16), mask=None";
const MODEL_PROMPT = "Python that builds the model, such as Net(depth=12)";

type Change = { model?: string; input?: string; variant?: string };
type Item = QuickPickItem & { act?(): Promise<void> };

export async function editScenario(server: FolderServer, uri: string, name: string): Promise<void> {
  const scenarios = await server.request("floplens/scenarios", { uri, name });
  if (!scenarios) throw new Error(`FlopLens knows no model named ${name} in this file.`);
  const { current, choices, variants, comment } = scenarios;

  const set = async (change: Change) =>
    (await server.request("floplens/setScenario", { uri, name, ...change }))?.error;
  const setOrFail = async (change: Change) => {
    const error = await set(change);
    if (error) throw new Error(error);
  };

  const items: Item[] = [
    {
      label: "$(edit) Type an input…",
      description: "a shape such as 1x3x224x224, or Python arguments",
      act: () => ask(`Input of ${name}`, INPUT_PROMPT, current?.input ?? "", (input) => set({ input })),
    },
    {
      label: "$(symbol-constructor) Type the constructor…",
      description: withoutIcons(current?.model ?? ""),
      act: () =>
        ask(`Constructor of ${name}`, MODEL_PROMPT, current?.model ?? `${name}()`, (model) => set({ model })),
    },
    {
      label: "$(comment) Write as a comment",
      detail: withoutIcons(comment.text.trim()),
      // The file may have been counted anew while the list was open.
      act: async () =>
        writeComment(((await server.request("floplens/scenarios", { uri, name })) ?? scenarios).comment),
    },
    {
      label: "$(search) Search again",
      description: "forget what was typed or picked",
      act: () => setOrFail({}),
    },
    { label: "Scenarios", kind: QuickPickItemKind.Separator },
    ...choices.map(({ label, detail, model, input }) => ({
      label: withoutIcons(label),
      description:
        model === current?.model && (!input || input === current.input) ? "Current" : withoutIcons(detail),
      act: () => setOrFail({ model, input: input ?? "" }),
    })),
    { label: "The author's runs", kind: QuickPickItemKind.Separator },
    ...variants.map(({ name: variant, command }) => ({
      label: withoutIcons(variant),
      description: withoutIcons(command),
      act: () => setOrFail({ variant }),
    })),
  ];
  const placeHolder = current
    ? `${current.model}(${current.input}), ${current.origin}`
    : "No input has worked yet";
  const picked = await window.showQuickPick(items, {
    title: `Scenario of ${name}`,
    placeHolder,
    matchOnDetail: true,
  });
  await picked?.act?.();
}

/** The box stays open, with the reason, until the server takes the input or the user gives up. */
function ask(
  title: string,
  prompt: string,
  value: string,
  submit: (input: string) => Promise<string | null | undefined>,
): Promise<void> {
  const box = window.createInputBox();
  box.title = title;
  box.prompt = prompt;
  box.value = value;
  box.show();
  return new Promise<void>((resolve, reject) => {
    box.onDidHide(() => resolve());
    box.onDidChangeValue(() => {
      box.validationMessage = undefined;
    });
    box.onDidAccept(async () => {
      if (box.busy || !box.value.trim()) return;
      box.busy = true;
      const error = await submit(box.value.trim()).catch(reject);
      box.busy = false;
      if (error) box.validationMessage = withoutLinks(error);
      else resolve();
    });
  }).finally(() => box.dispose());
}

async function writeComment({ uri, line, replaces, text }: Scenarios["comment"]): Promise<void> {
  const start = new Position(line, 0);
  const editor = await window.showTextDocument(Uri.parse(uri), { selection: new Range(start, start) });
  if (!(await editor.edit((edit) => edit.replace(new Range(line, 0, line + replaces, 0), text))))
    throw new Error("The comment could not be written.");
}
