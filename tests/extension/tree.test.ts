import { expect, test } from "vitest";
import { costliest } from "../../extension/panel/costliest";
import {
  buildTree,
  depthThatFits,
  matching,
  nodeAt,
  own,
  pathOf,
  placeOf,
  type Tree,
  visibleRows,
} from "../../extension/panel/tree";
import type { Cost, Layer, LineCosts } from "../../extension/src/protocol";

const at = (line: number) => ({ uri: "file:///net.py", line });
const cost = (flops: number, params = 0): Cost => ({
  params,
  trainable_params: params,
  flops,
  macs: 0,
  madds: 0,
  bytes_read: 0,
  bytes_written: 0,
  dmas: 0,
  output_bytes: 0,
  forecast_s: null,
  measured_s: null,
});

/** Rows of path, FLOPs, parameters, repeat and line. */
function layers(...rows: [string, number, number, number, number?][]): Layer[] {
  return rows.map(([path, flops, params, repeat, line], index) => ({
    path,
    name: path.split(".").at(-1) || "Net",
    description: path.endsWith("up") ? "Linear(4, 8)" : "Module",
    parent: index ? rows.findIndex(([other]) => other === path.split(".").slice(0, -1).join(".")) : -1,
    calls: 1,
    cost: cost(flops, params),
    shape: "",
    place: line === undefined ? null : at(line),
    repeat,
  }));
}

const NET = layers(
  ["", 100, 26, 1, 10],
  ["stem", 10, 2, 1, 12],
  ["blocks", 80, 20, 1, 13],
  ["blocks.0", 40, 10, 2],
  ["blocks.0.up", 30, 10, 1, 3],
  ["blocks.1", 40, 10, 0],
  ["blocks.1.up", 30, 10, 1, 3],
  ["up", 8, 4, 1, 14],
);
const folded = buildTree(NET, true) as Tree;
const unfolded = buildTree(NET, false) as Tree;
const paths = (...args: Parameters<typeof visibleRows>) =>
  visibleRows(...args).map(({ node }) => pathOf(node));

test("a folded run sums its blocks, and the layers at the same position in them", () => {
  expect(folded.nodes.map((node) => [pathOf(node), node.repeat, node.cost.flops])).toEqual([
    ["Net", 1, 100],
    ["stem", 1, 10],
    ["blocks", 1, 80],
    ["blocks.0–1", 2, 2 * 40],
    ["blocks.0–1.up", 1, 2 * 30],
    ["up", 1, 8],
  ]);
});

test("unfolded, every layer is its own node", () => {
  expect(unfolded.nodes.map(({ members }) => members)).toEqual(NET.map((layer) => [layer]));
});

test("own costs add up to the model's, folded or not", () => {
  for (const { nodes } of [folded, unfolded])
    expect(nodes.reduce((total, node) => total + own(node, ({ flops }) => flops), 0)).toBe(100);
});

test("blocks that share their weights do not multiply them", () => {
  const tied = buildTree(layers(["", 2, 5, 1], ["a1", 1, 5, 2], ["a2", 1, 5, 0]), true);
  expect(tied?.nodes[1]?.cost).toMatchObject({ flops: 2, params: 5, forecast_s: null });
});

test("identical layers with names of their own are not folded", () => {
  const tree = buildTree(layers(["", 3, 3, 1], ["q", 1, 1, 3], ["k", 1, 1, 0], ["v", 1, 1, 0]), true);
  expect(tree?.nodes.map(({ name }) => name)).toEqual(["Net", "q", "k", "v"]);
});

test("sorting orders siblings and keeps children under their parent", () => {
  expect(
    paths(
      folded.root,
      () => true,
      (a, b) => a.cost.flops - b.cost.flops,
    ),
  ).toEqual(["Net", "up", "stem", "blocks", "blocks.0–1", "blocks.0–1.up"]);
});

test("a filter matches every word in any member's path or type, and keeps the ancestors", () => {
  expect(paths(folded.root, () => true, undefined, matching(folded, "LINEAR blocks.1"))).toEqual([
    "Net",
    "blocks",
    "blocks.0–1",
    "blocks.0–1.up",
  ]);
  expect(paths(folded.root, () => true, undefined, matching(folded, "absent"))).toEqual([]);
});

test("as many levels open as fit, and the root's always", () => {
  expect([1, 5, 6, 100].map((rows) => depthThatFits(unfolded, rows))).toEqual([1, 1, 2, 3]);
});

test("a layer without a line stands at its owner's", () => {
  expect(folded.nodes.map((node) => placeOf(node)?.line)).toEqual([10, 12, 13, 13, 3, 14]);
});

const line = (number: number, text: string, flops = 0): LineCosts => ({
  place: at(number),
  text,
  calls: 1,
  cost: cost(flops),
  own: cost(flops),
});

test.each([
  [12, "stem"],
  [6, "blocks.0–1.up"],
  [17, "up"],
  [18, "blocks"],
  [19, undefined],
])("the cursor on line %i selects %s", (number, path) => {
  const lines = [
    line(6, "self.up(x)"),
    line(17, "self.up(x)"),
    line(18, "self.stem(self.blocks(x))"),
    line(19, "x + 1"),
  ];
  const node = nodeAt(folded, lines, at(number));
  expect(node && pathOf(node)).toBe(path);
});

test.each([
  [
    [20, 30, 25, 15, 10],
    ["1", "2", "0"],
  ],
  [
    [0, 60, 40],
    ["1", "2"],
  ],
  [
    [98, 2],
    ["blocks.0–1.up", "blocks.0–1", "stem"],
  ],
  [[], ["blocks.0–1.up", "blocks.0–1", "stem"]],
])("of lines with %j FLOPs and their layers, %j are the costliest things", (flops, names) => {
  const view = { lines: flops.map((own, index) => line(index, String(index), own)), total: cost(100) };
  expect(costliest(view, folded, (each) => each.flops).map(({ name }) => name)).toEqual(names);
});

test("a layer that the server has folded stands for all its members", () => {
  const [root, experts] = layers(["", 640, 64, 1], ["0", 640, 64, 1]) as [Layer, Layer];
  const tree = buildTree([root, { ...experts, folded: { siblings: 8, members: 64 } }], true);
  expect(tree?.nodes[1]).toMatchObject({ repeat: 8, count: 64, cost: { flops: 640 } });
});
