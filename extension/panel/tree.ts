/** Turns the view's flat list of layers into the tree that the table and the charts draw. */
import type { Cost, FileLine, Layer, View } from "../src/protocol";
import { growth } from "./units";

export interface Node {
  /** Stays the same from one edit to the next. */
  key: string;
  name: string;
  /** The first of the layers that the node stands for. */
  layer: Layer;
  /** Several inside a folded run of identical blocks. */
  members: Layer[];
  /** How many layers it sums. The server folds a large model itself, so this may be more than `members`. */
  count: number;
  /** The length of the run that is folded at this node, or 1. */
  repeat: number;
  /** The sum over the members. */
  cost: Cost;
  depth: number;
  parent: Node | undefined;
  children: Node[];
}

export interface Tree {
  root: Node;
  /** Depth first. */
  nodes: Node[];
}

export interface Row {
  node: Node;
  isOpen: boolean;
}

function sum(members: Layer[], parent: Node | undefined): Cost {
  const total = { ...(members[0] as Layer).cost };
  for (const { cost } of members.slice(1))
    for (const key of Object.keys(total) as (keyof Cost)[]) {
      const value = cost[key];
      if (value !== null) total[key] = (total[key] ?? 0) + value;
    }
  // Blocks may share their weights.
  for (const key of ["params", "trainable_params"] as const)
    if (parent && members.length > 1) total[key] = Math.min(total[key], parent.cost[key]);
  return total;
}

/** How many of a run's first layers differ only by a number. `q_proj` and `k_proj` stay apart, however alike. */
function numberedAlike(run: Layer[]): number {
  const stems = run.map(({ name }) => name.replace(/\d+/g, ""));
  const other = stems.findIndex((stem) => stem !== stems[0]);
  return Math.max(1, other < 0 ? run.length : other);
}

/** With `fold`, a run of identical siblings becomes one node, and so does each layer at the same position in them. */
export function buildTree(layers: Layer[], fold: boolean): Tree | undefined {
  if (!layers[0]) return undefined;
  const childrenOf = new Map<Layer | undefined, Layer[]>(layers.map((layer) => [layer, []]));
  for (const layer of layers) childrenOf.get(layers[layer.parent])?.push(layer);
  const nodes: Node[] = [];

  function grow(members: Layer[], name: string, repeat: number, parent: Node | undefined): Node {
    const layer = members[0] as Layer;
    const [key, depth] = parent ? [`${parent.key}/${layer.name}`, parent.depth + 1] : ["", 0];
    const node: Node = {
      key,
      name,
      layer,
      members,
      count: layer.folded?.members ?? members.length,
      repeat: layer.folded?.siblings ?? repeat,
      cost: sum(members, parent),
      depth,
      parent,
      children: [],
    };
    nodes.push(node);
    const siblings = childrenOf.get(layer) ?? [];
    for (let start = 0, run = 1; start < siblings.length; start += run) {
      const first = siblings[start] as Layer;
      run = fold ? numberedAlike(siblings.slice(start, start + first.repeat)) : 1;
      const alike = members.flatMap((member) => childrenOf.get(member)?.slice(start, start + run) ?? []);
      const label = run > 1 ? `${first.name}–${siblings[start + run - 1]?.name}` : first.name;
      node.children.push(grow(alike, label, run, node));
    }
    return node;
  }

  return { root: grow([layers[0]], layers[0].name, 1, undefined), nodes };
}

export function ancestors(node: Node): Node[] {
  return node.parent ? [...ancestors(node.parent), node.parent] : [];
}

/** Many layers, such as those inside a library's block, have no line of the user's, and stand at their owner's. */
export function placeOf(node: Node): FileLine | null {
  return node.layer.place ?? (node.parent ? placeOf(node.parent) : null);
}

/** "blocks.0–31.attention" */
export function pathOf(node: Node): string {
  return node.parent?.parent ? `${pathOf(node.parent)}.${node.name}` : node.name;
}

/** The nodes that match, and their ancestors. */
export function matching({ nodes }: Tree, filter: string): Set<Node> {
  const words = filter.toLowerCase().split(/\s+/);
  const matches = (layer: Layer) => {
    const text = `${layer.path} ${layer.description}`.toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const kept = new Set<Node>();
  for (const node of nodes)
    if (node.members.some(matches))
      for (let up: Node | undefined = node; up && !kept.has(up); up = up.parent) kept.add(up);
  return kept;
}

export function visibleRows(
  root: Node,
  isOpen: (node: Node) => boolean,
  compare?: (a: Node, b: Node) => number,
  kept?: Set<Node>,
): Row[] {
  const rows: Row[] = [];
  const visit = (node: Node) => {
    if (kept && !kept.has(node)) return;
    const row = { node, isOpen: node.children.length > 0 && isOpen(node) };
    rows.push(row);
    if (row.isOpen) (compare ? node.children.toSorted(compare) : node.children).forEach(visit);
  };
  visit(root);
  return rows;
}

/** How many levels can be open at first without more than `mostRows` rows; the root always is. */
export function depthThatFits({ nodes }: Tree, mostRows: number): number {
  const atDepth: number[] = [];
  for (const { depth } of nodes) atDepth[depth] = (atDepth[depth] ?? 0) + 1;
  let [depth, rows] = [1, 1 + (atDepth[1] ?? 0)];
  while (depth + 1 < atDepth.length && rows + (atDepth[depth + 1] ?? 0) <= mostRows)
    rows += atDepth[++depth] ?? 0;
  return depth;
}

export function samePlace(a: FileLine | null | undefined, b: FileLine | null | undefined): boolean {
  return !!a && a.line === b?.line && a.uri === b.uri;
}

/** The layer that is defined on a line, else the costliest one that the line calls as `self.name`. */
export function nodeAt({ nodes }: Tree, lines: View["lines"], place: FileLine): Node | undefined {
  const defined = nodes.find((node) => node.members.some((layer) => samePlace(layer.place, place)));
  if (defined) return defined;
  const text = lines.find((line) => samePlace(line.place, place))?.text ?? "";
  const names = [...text.matchAll(/\bself\.(\w+)/g)].map(([, name]) => name);
  const called = nodes.filter(({ layer }) => names.includes(layer.name) && layer.place?.uri === place.uri);
  // Several classes may use the same name. A class's constructor is the nearest one above its `forward`.
  const distance = ({ layer }: Node) => {
    const above = place.line - (layer.place?.line ?? 0);
    return above >= 0 ? above : Number.MAX_SAFE_INTEGER + above;
  };
  const nearest = names.flatMap(
    (name) =>
      called.filter(({ layer }) => layer.name === name).sort((a, b) => distance(a) - distance(b))[0] ?? [],
  );
  return nearest.sort((a, b) => b.cost.flops - a.cost.flops)[0];
}

/** A node's figure without its children's. */
export function own(node: Node, figure: (cost: Cost) => number | null): number {
  const below = node.children.reduce((total, child) => total + (figure(child.cost) ?? 0), 0);
  return Math.max(0, (figure(node.cost) ?? 0) - below);
}

/** Of its FLOPs since the baseline. */
export function growthOf({ members, cost }: Node): string {
  const earlier = members.map((layer) => layer.earlier_flops);
  if (earlier.includes(undefined)) return "";
  if (earlier.every((flops) => flops === null)) return "new";
  return growth(
    earlier.reduce((total: number, flops) => total + (flops ?? 0), 0),
    cost.flops,
  );
}
