/** One model: its header, and the tabs that show its costs, which share one selection. */
import { useLayoutEffect, useMemo } from "preact/hooks";
import type { Asked, ToPanel } from "../src/messages";
import type { Target, View } from "../src/protocol";
import { CostliestLines } from "./CostliestLines";
import { CostMap } from "./CostMap";
import { Header } from "./Header";
import { reveal, useKept } from "./host";
import { LayerTable } from "./LayerTable";
import { MemoryChart } from "./MemoryChart";
import { metricsOf, yardstickOf } from "./metrics";
import { Roofline } from "./Roofline";
import { Summary } from "./Summary";
import { type Tab, Tabs } from "./Tabs";
import { Timeline } from "./Timeline";
import { buildTree, type Node, nodeAt, placeOf } from "./tree";
import { WhatIf } from "./WhatIf";

/** What the user last pointed at: a line in the editor, or a layer. */
export type Pointer = Extract<ToPanel, { type: "cursor" | "select" }>;

interface Props {
  view: View;
  targets: Target[];
  asked: Asked[];
  pointer: Pointer | undefined;
  onPoint(pointer: Pointer): void;
}

export function Model({ view, targets, asked, pointer, onPoint }: Props) {
  const [tab, setTab] = useKept<Tab>("tab", "Summary");
  const [fold, setFold] = useKept("fold", true);
  const tree = useMemo(() => buildTree(view.layers, fold), [view, fold]);
  const metrics = useMemo(() => metricsOf(view), [view]);
  const selected = useMemo(() => {
    if (!tree || !pointer) return undefined;
    if (pointer.type === "cursor") return nodeAt(tree, view.lines, pointer.place);
    return tree.nodes.find(({ members }) => members.some(({ path }) => path === pointer.path));
  }, [tree, pointer]);

  // The summary has no row for the layer whose lens was clicked.
  useLayoutEffect(() => {
    if (pointer?.type === "select" && pointer.isFromLens && tab === "Summary") setTab("Layers");
  }, [pointer]);

  function onSelect(node: Node, withSource: boolean) {
    onPoint({ type: "select", path: node.layer.path });
    if (withSource) reveal(placeOf(node));
  }

  function showNotes() {
    setTab("Summary");
    requestAnimationFrame(() => document.querySelector(".doubts, .assumed")?.scrollIntoView());
  }

  function content() {
    const { target, memory } = view;
    if (tab === "Summary")
      return (
        <Summary
          view={view}
          tree={fold ? tree : buildTree(view.layers, true)}
          metric={metrics[yardstickOf(view)]}
          onSelect={onSelect}
          onWhatIf={() => setTab("What if")}
        />
      );
    if (!tree) return null;
    if (tab === "Lines")
      return (
        <CostliestLines
          view={view}
          metrics={metrics}
          cursor={pointer?.type === "cursor" ? pointer.place : undefined}
        />
      );
    if (tab === "Memory") return memory && <MemoryChart memory={memory} target={target} />;
    if (tab === "Timeline") return <Timeline key={`${view.uri}#${view.name}`} view={view} />;
    if (tab === "What if") return <WhatIf view={view} asked={asked} />;
    const shared = { key: `${view.uri}#${view.name}`, tree, selected, onSelect };
    if (tab === "Roofline") return target && <Roofline {...shared} target={target} />;
    if (tab === "Map") return <CostMap {...shared} metrics={metrics} />;
    return <LayerTable {...shared} metrics={metrics} summons={pointer} fold={fold} onFold={setFold} />;
  }

  return (
    <>
      <Header view={view} targets={targets} onNotes={showNotes} />
      <Tabs tab={tab} onPick={setTab} />
      <div role="tabpanel" key={tab} aria-label={tab} class={view.stale ? "stale" : undefined}>
        {content() ?? <p class="empty">This appears once the model runs.</p>}
      </div>
    </>
  );
}
