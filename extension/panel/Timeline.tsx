/** When the host, the GPU and each link are busy over one step. A click leads to the line. */
import { barX, text } from "@observablehq/plot";
import { useCallback, useEffect, useMemo, useState } from "preact/hooks";
import type { Timeline as Lanes, Span, View } from "../src/protocol";
import { Chart } from "./Chart";
import { nameOf } from "./controls";
import { reveal, timeline } from "./host";
import { PHASE_COLOURS } from "./MemoryChart";
import { duration } from "./units";

const COLOURS = { ...PHASE_COLOURS, transfer: "var(--vscode-charts-yellow)" };
const LANE_PIXELS = 34;
const MOST_ZOOM = 2 ** 20;

type Bar = Span & { lane: string; kind: keyof typeof COLOURS };

function describe({ name, others, start_s, end_s, layer, place }: Bar): string {
  const what = others ? `${name} and ${others} more` : name;
  return [`${what}, ~${duration(end_s - start_s)}`, layer, place && nameOf(place)].filter(Boolean).join("\n");
}

export function Timeline({ view }: { view: View }) {
  /** As shares of the step. */
  const [{ start, width }, setWindow] = useState({ start: 0, width: 1 });
  const [shown, setShown] = useState<(Lanes & { domain: number[] }) | null>();
  useEffect(() => {
    let isWanted = true;
    const [start_s, end_s] = [start, start + width].map((share) => share * (shown?.total_s ?? 0)) as [
      number,
      number,
    ];
    timeline(width < 1 ? { start_s, end_s } : {}).then(
      (lanes) =>
        isWanted &&
        setShown(lanes && { ...lanes, domain: width < 1 ? [start_s, end_s] : [0, lanes.total_s] }),
    );
    return () => {
      isWanted = false;
    };
  }, [view, start, width]);

  const bars: Bar[] = useMemo(
    () =>
      (shown?.lanes ?? []).flatMap(({ name, is_transfer, spans }) =>
        spans.map((span) => ({
          ...span,
          lane: name,
          kind: is_transfer ? ("transfer" as const) : span.phase,
        })),
      ),
    [shown],
  );
  const [first = 0, last = 0] = shown?.domain ?? [];
  const [x1, x2] = [(bar: Bar) => Math.max(bar.start_s, first), (bar: Bar) => Math.min(bar.end_s, last)];
  const options = useCallback(
    (width_px: number) => {
      const names = shown?.lanes.map(({ name }) => name) ?? [];
      return {
        marginLeft: 6,
        marginRight: 14,
        marginTop: 12,
        marginBottom: 22,
        x: {
          domain: [first, last],
          label: null,
          ticks: (width_px < 260 ? [1, 3] : [1, 2, 3]).map((part) => first + (part * (last - first)) / 4),
          grid: true,
          tickFormat: (at: number) => `${first ? "+" : ""}${duration(at - first)}`,
        },
        y: { domain: names, axis: null, paddingInner: 0.5, paddingOuter: 0.1 },
        marks: [
          barX(bars, { x1, x2, y: "lane", fill: ({ kind }: Bar) => COLOURS[kind], insetRight: -0.4 }),
          text(names, {
            y: (name: string) => name,
            frameAnchor: "left",
            dy: -LANE_PIXELS / 2 + 2,
            fontSize: 11,
          }),
        ],
      };
    },
    [shown],
  );

  if (!shown)
    return <p class="empty">{shown === null ? "There is no timeline to show." : "Playing the step…"}</p>;
  const move = (label: string, sign: string, shift: number, factor: number) => {
    const wide = Math.min(1, Math.max(width * factor, 1 / MOST_ZOOM));
    const from = Math.min(1 - wide, Math.max(0, start + shift * width + (width - wide) / 2));
    const onClick = () => setWindow({ start: from, width: wide });
    return (
      <button
        type="button"
        class="secondary"
        title={label}
        aria-label={label}
        aria-disabled={from === start && wide === width}
        onClick={onClick}
      >
        {sign}
      </button>
    );
  };
  return (
    <>
      <div class="toolbar questions">
        {move("Zoom in", "+", 0, 1 / 4)}
        {move("Zoom out", "−", 0, 4)}
        {move("Earlier", "←", -0.75, 1)}
        {move("Later", "→", 0.75, 1)}
        <span class="quiet">
          ~{duration(last - first)}
          {first > 0 && ` from ${duration(first)}`}
          {shown.rank !== null && `, rank ${shown.rank}`}
        </span>
      </div>
      <div class="lanes" style={{ "--height": `${LANE_PIXELS * shown.lanes.length + 34}px` }}>
        <Chart<Bar>
          label="The step's timeline"
          options={options}
          points={bars}
          at={(bar) => ({ x: x1(bar), x2: x2(bar), y: bar.lane })}
          describe={describe}
          caption={`A forecast for ${view.target?.label}. Click an operator to go to its line.`}
          onPick={({ place }) => reveal(place)}
        />
      </div>
      <ul class="legend">
        {Object.entries(COLOURS).map(
          ([kind, colour]) =>
            bars.some((bar) => bar.kind === kind) && (
              <li key={kind}>
                <span class="swatch" style={{ "--hue": colour }} />
                {kind}
              </li>
            ),
        )}
      </ul>
    </>
  );
}
