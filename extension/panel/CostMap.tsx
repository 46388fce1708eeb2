/** An icicle chart from left to right: each layer's height is its share of the cost. */
import { hierarchy, partition } from "d3-hierarchy";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Link, Picker } from "./controls";
import { useKept } from "./host";
import { type Metric, type MetricName, shareOf } from "./metrics";
import { ancestors, type Node, own, pathOf, type Tree } from "./tree";
import { share } from "./units";
import { useSize } from "./useSize";

const COLUMN_PX = 88;
const THINNEST_PX = 2;
const LABEL_PX = 16;
const HUES = ["blue", "green", "purple", "yellow", "red"];

interface Props {
  tree: Tree;
  metrics: Record<MetricName, Metric>;
  selected: Node | undefined;
  onSelect(node: Node, reveal: boolean): void;
}

export function CostMap({ tree, metrics, selected, onSelect }: Props) {
  const { ref, width, height } = useSize();
  const [by, setBy] = useKept<MetricName>("map", "flops");
  const [zoomKey, setZoomKey] = useState("");
  const metric = metrics[by];
  const zoomed = useMemo(() => tree.nodes.find(({ key }) => key === zoomKey) ?? tree.root, [tree, zoomKey]);

  const { cells, columns, total } = useMemo(() => {
    // A container mostly returns its last child's output, so only the leaves' outputs are summed.
    const weigh = (node: Node) => (metric.addsUp || !node.children.length ? own(node, metric.of) : 0);
    const root = partition<Node>().size([height, 1])(hierarchy(zoomed).sum(weigh));
    const visible = root.descendants().filter(({ x0, x1 }) => x1 - x0 >= THINNEST_PX);
    // The path above the map names the top layer, so it needs a column only when it is alone.
    const below = visible.length > 1 ? visible.slice(1) : visible;
    const levels = below.reduce((most, { depth }) => Math.max(most, depth), 1);
    const columns = Math.min(levels, Math.max(2, Math.floor(width / COLUMN_PX)));
    return {
      cells: below.filter(({ depth }) => depth <= columns),
      columns,
      total: hierarchy(tree.root).sum(weigh).value ?? 0,
    };
  }, [tree, zoomed, metric, width, height]);

  const typeOf = ({ layer }: Node) => layer.description.split(" ")[0];
  const types = [...new Set(cells.map(({ data }) => typeOf(data)))];
  const zoom = (node: Node) => node.children.length && setZoomKey(node.key);

  // One cell is in the order of tabs, and the keys go on from it. A zoom takes the cell that has the focus away.
  const [focusKey, setFocusKey] = useState<string>();
  const focusable = cells.find(({ data }) => data.key === (focusKey ?? selected?.key)) ?? cells[0];
  const isMoving = useRef(false);
  useLayoutEffect(() => {
    if (isMoving.current) ref.current?.querySelector<HTMLElement>('[tabindex="0"]')?.focus();
    isMoving.current = false;
  });
  function onKeyDown(event: KeyboardEvent, node: Node) {
    const at = cells.findIndex(({ data }) => data === node);
    const move = {
      ArrowDown: () => setFocusKey((cells[at + 1]?.data ?? node).key),
      ArrowUp: () => setFocusKey((cells[at - 1]?.data ?? node).key),
      ArrowRight: () => zoom(node),
      ArrowLeft: () => {
        setFocusKey(zoomed.key);
        zoom(zoomed.parent ?? zoomed);
      },
    }[event.key];
    if (!move) return;
    event.preventDefault();
    isMoving.current = true;
    move();
  }

  return (
    <>
      <div class="toolbar">
        <nav aria-label="Zoom">
          {ancestors(zoomed).map((node) => (
            <span key={node.key}>
              <Link onClick={() => zoom(node)}>{node.name}</Link> ›{" "}
            </span>
          ))}
          {zoomed.name}
        </nav>
        <Picker
          label="Size by"
          value={by}
          options={Object.values(metrics).map(({ name, label }) => [name, label] as const)}
          onPick={setBy}
        />
      </div>
      <div ref={ref} class="map">
        {cells.map(({ data: node, depth, x0, x1, value = 0 }) => {
          const name = node.repeat > 1 ? `${node.name} ×${node.repeat}` : node.name;
          const title = `${pathOf(node)}\n${node.layer.description}\n${metric.full(value)}, ${shareOf(metric, value, total)}`;
          return (
            <button
              key={node.key}
              type="button"
              class="cell"
              title={title}
              aria-label={title}
              aria-current={node === selected}
              tabIndex={node === focusable?.data ? 0 : -1}
              style={{
                left: `${(100 * Math.max(0, depth - 1)) / columns}%`,
                width: `${100 / columns}%`,
                top: `${x0}px`,
                height: `${x1 - x0}px`,
                "--hue": `var(--vscode-charts-${HUES[types.indexOf(typeOf(node)) % HUES.length]})`,
              }}
              onClick={() => onSelect(node, true)}
              onDblClick={() => zoom(node)}
              onKeyDown={(event) => onKeyDown(event, node)}
            >
              {x1 - x0 >= LABEL_PX && (
                <span>
                  <b>{name}</b> {x1 - x0 < 2 * LABEL_PX && share(value, total)}
                </span>
              )}
              {x1 - x0 >= 2 * LABEL_PX && <span>{`${share(value, total)} · ${metric.brief(value)}`}</span>}
              {x1 - x0 >= 3 * LABEL_PX && <span>{typeOf(node)}</span>}
            </button>
          );
        })}
        {!total && <p class="empty">No layer has any of this cost.</p>}
      </div>
      <p class="caption">Shares of {metric.basis}. Double-click or → zooms.</p>
    </>
  );
}
