/** The layer tree. Only the rows on screen exist in the page, so its size does not matter. */
// biome-ignore-all lint/a11y/useSemanticElements: a table element cannot be virtualised, so this is an ARIA tree grid.
// biome-ignore-all lint/a11y/useFocusableInteractive: the grid keeps the focus and names its active row.
// biome-ignore-all lint/a11y/useKeyWithClickEvents: the grid handles the keys for its rows.
import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import { Growth, ShareBar } from "./controls";
import { useKept } from "./host";
import { type Metric, type MetricName, shareOf, summarise } from "./metrics";
import {
  ancestors,
  depthThatFits,
  growthOf,
  matching,
  type Node,
  pathOf,
  type Row,
  type Tree,
  visibleRows,
} from "./tree";
import { useSize } from "./useSize";

const ROW_PX = 22;
const SPARE_ROWS = 12;
const ROWS_OPEN_AT_FIRST = 60;
const [NAME_PX, FIGURE_PX, SHAPE_PX] = [130, 72, 130];

interface Props {
  tree: Tree;
  metrics: Record<MetricName, Metric>;
  selected: Node | undefined;
  /** A new value asks for the selected row to be brought into view. */
  summons: unknown;
  fold: boolean;
  onFold(fold: boolean): void;
  onSelect(node: Node, reveal: boolean): void;
}

type Order = { by: MetricName | "name"; descending: boolean } | null;

function comparison(order: Order, metrics: Props["metrics"]) {
  if (!order) return undefined;
  const { by, descending } = order;
  const { compare } = new Intl.Collator("en", { numeric: true });
  const ascending = (a: Node, b: Node) =>
    by === "name" ? compare(a.name, b.name) : (metrics[by].of(a.cost) ?? 0) - (metrics[by].of(b.cost) ?? 0);
  return descending ? (a: Node, b: Node) => ascending(b, a) : ascending;
}

/** Figures go largest first, then smallest first, then back to the model's own order. */
function nextOrder(order: Order, by: MetricName | "name"): Order {
  const first = by !== "name";
  if (order?.by !== by) return { by, descending: first };
  return order.descending === first ? { by, descending: !first } : null;
}

export function LayerTable({ tree, metrics, selected, summons, fold, onFold, onSelect }: Props) {
  const { ref, width, height } = useSize();
  const [top, setTop] = useState(0);
  const [filter, setFilter] = useState("");
  const [order, setOrder] = useKept<Order>("order", null);
  const [opened, setOpened] = useState<Record<string, boolean>>({});
  const [openedInFilter, setOpenedInFilter] = useState<Record<string, boolean>>({});

  const kept = useMemo(() => (filter.trim() ? matching(tree, filter.trim()) : undefined), [tree, filter]);
  const [overrides, setOverrides] = kept ? [openedInFilter, setOpenedInFilter] : [opened, setOpened];
  const rows = useMemo(() => {
    const depth = kept ? Number.POSITIVE_INFINITY : depthThatFits(tree, ROWS_OPEN_AT_FIRST);
    return visibleRows(
      tree.root,
      (node) => overrides[node.key] ?? node.depth < depth,
      comparison(order, metrics),
      kept,
    );
  }, [tree, overrides, order, metrics, kept]);
  const current = useMemo(() => rows.findIndex(({ node }) => node === selected), [rows, selected]);
  const setOpen = (nodes: Node[], isOpen: boolean) =>
    setOverrides((old) => ({ ...old, ...Object.fromEntries(nodes.map(({ key }) => [key, isOpen])) }));

  const [isSummoned, setSummoned] = useState(false);
  useLayoutEffect(() => {
    if (selected) setOpen(ancestors(selected), true);
    setSummoned(true);
  }, [summons, selected?.key]);
  useLayoutEffect(() => {
    const list = ref.current;
    if (!isSummoned || !list || !height) return;
    setSummoned(false);
    // The heading stays at the top and covers one row.
    if (current >= 0)
      list.scrollTop = Math.min(current * ROW_PX, Math.max(list.scrollTop, (current + 2) * ROW_PX - height));
  }, [isSummoned, current, height]);

  function onKeyDown(event: KeyboardEvent) {
    if (event.target !== event.currentTarget || event.ctrlKey || event.metaKey || event.altKey) return;
    const row = rows[current];
    const page = Math.max(1, Math.floor(height / ROW_PX) - 2);
    const go = (index: number) => {
      const next = rows[Math.max(0, Math.min(rows.length - 1, index))];
      if (next) onSelect(next.node, false);
    };
    const action = {
      ArrowDown: () => go(current + 1),
      ArrowUp: () => go(current - 1),
      PageDown: () => go(current + page),
      PageUp: () => go(current - page),
      Home: () => go(0),
      End: () => go(rows.length),
      ArrowRight: () => (!row || row.isOpen ? go(current + 1) : setOpen([row.node], true)),
      ArrowLeft: () =>
        row?.isOpen ? setOpen([row.node], false) : row?.node.parent && onSelect(row.node.parent, false),
      " ": () => row && setOpen([row.node], !row.isOpen),
      Enter: () => row && onSelect(row.node, true),
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  }

  const all = Object.values(metrics);
  const columns = all.slice(
    0,
    Math.max(1, Math.floor((width - NAME_PX - Math.max(0, width - 300) / 3) / FIGURE_PX)),
  );
  const withShape = width >= 2 * NAME_PX + all.length * FIGURE_PX + SHAPE_PX;
  const largestOutput = useMemo(
    () => tree.nodes.reduce((most, { cost }) => Math.max(most, cost.output_bytes), 0),
    [tree],
  );
  const template = `minmax(0, 1fr)${withShape ? ` ${SHAPE_PX}px` : ""} repeat(${columns.length}, ${FIGURE_PX}px)`;

  const heading = (by: MetricName | "name", label: string, title: string) => (
    <div
      key={by}
      role="columnheader"
      class={by === "name" ? "name" : "figure"}
      aria-sort={order?.by !== by ? "none" : order.descending ? "descending" : "ascending"}
    >
      <button type="button" title={title} onClick={() => setOrder(nextOrder(order, by))}>
        {label}
      </button>
    </div>
  );

  const figure = (node: Node, metric: Metric) => {
    const value = metric.of(node.cost);
    const whole = metric.addsUp ? (metric.of(tree.root.cost) ?? 0) : largestOutput;
    return (
      <div
        key={metric.name}
        role="gridcell"
        class="figure"
        data-metric={metric.name}
        title={value && metric.addsUp ? `${metric.full(value)}, ${shareOf(metric, value, whole)}` : undefined}
      >
        {value ? (
          <>
            <ShareBar part={value} whole={whole} />
            <span>{metric.brief(value)}</span>
          </>
        ) : (
          <span class="quiet">–</span>
        )}
      </div>
    );
  };

  const line = ({ node, isOpen }: Row, index: number) => (
    <div
      key={node.key}
      id={`row-${index}`}
      role="row"
      class="row"
      aria-rowindex={index + 2}
      aria-level={node.depth + 1}
      aria-expanded={node.children.length ? isOpen : undefined}
      aria-selected={node === selected}
      title={[
        pathOf(node),
        node.layer.description,
        node.layer.shape && `Output ${node.layer.shape}`,
        summarise(node.cost, all),
        node.count > 1 && `The sum of ${node.count} layers that are alike`,
      ]
        .filter(Boolean)
        .join("\n")}
      onClick={(event) =>
        (event.target as Element).matches(".twistie") && node.children.length
          ? setOpen([node], !isOpen)
          : onSelect(node, true)
      }
      onDblClick={(event) => (event.target as Element).matches(".twistie") || setOpen([node], !isOpen)}
    >
      <div role="gridcell" class="name" style={{ paddingLeft: `${2 + 8 * node.depth}px` }}>
        <span class="twistie" />
        <span class={all.some(({ addsUp, of }) => addsUp && of(node.cost)) ? "label" : "label quiet"}>
          {node.name}
        </span>
        {node.repeat > 1 && <span class="badge">×{node.repeat}</span>}
        <Growth text={growthOf(node)} />
        {node.layer.description !== node.name && <span class="description">{node.layer.description}</span>}
      </div>
      {withShape && (
        <div role="gridcell" class="shape">
          {node.layer.shape}
        </div>
      )}
      {columns.map((metric) => figure(node, metric))}
    </div>
  );

  const isAlwaysFolded = tree.root.layer.folded !== undefined;
  const shown = Math.ceil(height / ROW_PX) + 2 * SPARE_ROWS;
  const first = Math.max(0, Math.min(Math.floor(top / ROW_PX) - SPARE_ROWS, rows.length - shown));
  return (
    <>
      <div class="toolbar">
        <input
          type="search"
          aria-label="Filter layers"
          placeholder="Filter"
          title="Filter by name or type"
          value={filter}
          onInput={(event) => {
            setFilter(event.currentTarget.value);
            setOpenedInFilter({});
            ref.current?.scrollTo(0, 0);
          }}
          onKeyDown={(event) => event.key === "ArrowDown" && ref.current?.focus()}
        />
        <label
          title={
            isAlwaysFolded
              ? "This model has too many layers to unfold. An export has them all"
              : "Show a run of identical blocks as one, with their figures summed"
          }
        >
          <input
            type="checkbox"
            aria-label="Fold repeats"
            checked={fold || isAlwaysFolded}
            disabled={isAlwaysFolded}
            onChange={(event) => onFold(event.currentTarget.checked)}
          />
          Fold
        </label>
      </div>
      <div
        ref={ref}
        role="treegrid"
        class="layers"
        tabIndex={0}
        aria-label="Layers"
        aria-rowcount={rows.length + 1}
        aria-activedescendant={current >= first && current < first + shown ? `row-${current}` : undefined}
        style={{ "--columns": template, "--row": `${ROW_PX}px` }}
        onScroll={(event) => setTop(event.currentTarget.scrollTop)}
        onKeyDown={onKeyDown}
      >
        <div role="row" class="row heading" aria-rowindex={1}>
          {heading("name", "Layer", "Sort by name")}
          {withShape && (
            <div role="columnheader" class="shape">
              Output
            </div>
          )}
          {columns.map(({ name, label, explanation }) => heading(name, label, explanation))}
        </div>
        <div
          role="rowgroup"
          style={{ height: `${rows.length * ROW_PX}px`, paddingTop: `${first * ROW_PX}px` }}
        >
          {rows.slice(first, first + shown).map((row, offset) => line(row, first + offset))}
        </div>
        {!rows.length && <p class="empty">No layer matches.</p>}
      </div>
      {columns.includes(metrics.time) && <p class="caption">{metrics.time.explanation}</p>}
    </>
  );
}
