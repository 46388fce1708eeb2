/** Picks the three things that cost a model most. */
import type { Cost, FileLine, View } from "../src/protocol";
import { type Node, own, pathOf, placeOf, type Tree } from "./tree";

const MOST = 3;

export interface Thing {
  /** A line's code, or a layer's path. */
  name: string;
  /** Of a layer. */
  node?: Node;
  place: FileLine | null;
  value: number;
}

const first = (things: Thing[]) =>
  things
    .filter(({ value }) => value > 0)
    .sort((a, b) => b.value - a.value)
    .slice(0, MOST);

/** The user's lines, as the editor marks them, unless one only hands most of the work to a library's layers. */
export function costliest(
  view: Pick<View, "lines" | "total">,
  tree: Tree,
  of: (cost: Cost) => number | null,
) {
  const lines = first(view.lines.map(({ text, place, own }) => ({ name: text, place, value: of(own) ?? 0 })));
  const layers = first(
    tree.nodes.map((node) => ({ name: pathOf(node), node, place: placeOf(node), value: own(node, of) })),
  );
  const [line = 0, layer = 0] = [lines[0]?.value, layers[0]?.value];
  const handsOver = line > (of(view.total) ?? 0) / 2 && line > 1.25 * layer;
  return handsOver || !lines.length ? layers : lines;
}
