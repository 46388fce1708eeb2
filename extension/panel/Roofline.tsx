/** Each layer's forecast speed against its arithmetic intensity, under the target's limits. */
import { dot, line, text } from "@observablehq/plot";
import { useCallback, useMemo } from "preact/hooks";
import type { View } from "../src/protocol";
import { Chart } from "./Chart";
import { type Node, own, pathOf, type Tree } from "./tree";
import { duration, quantity, share } from "./units";

const MOST_DOTS = 300;
const [MEMORY_BOUND, COMPUTE_BOUND] = ["var(--vscode-charts-blue)", "var(--vscode-charts-green)"];

interface Dot {
  node: Node;
  /** FLOPs for each byte moved. */
  intensity: number;
  flops_per_s: number;
  forecast_s: number;
}

interface Props {
  tree: Tree;
  target: NonNullable<View["target"]>;
  selected: Node | undefined;
  onSelect(node: Node, reveal: boolean): void;
}

/** Only a layer's own work is plotted, so that a block does not repeat its children. */
function dotsOf({ nodes }: Tree): Dot[] {
  const dots = nodes.flatMap((node) => {
    const flops = own(node, (cost) => cost.flops);
    const bytes = own(node, (cost) => cost.bytes_read + cost.bytes_written);
    const forecast_s = own(node, (cost) => cost.forecast_s);
    return flops && bytes && forecast_s
      ? [{ node, intensity: flops / bytes, flops_per_s: flops / forecast_s, forecast_s }]
      : [];
  });
  return dots.sort((a, b) => b.forecast_s - a.forecast_s).slice(0, MOST_DOTS);
}

function powersOfTen([low, high]: [number, number], most: number): number[] {
  const powers = [];
  for (let power = Math.ceil(Math.log10(low)); 10 ** power <= high; power++) powers.push(10 ** power);
  const step = Math.ceil(powers.length / Math.max(2, most));
  return powers.filter((_, at) => (powers.length - 1 - at) % step === 0);
}

export function Roofline({ tree, target, selected, onSelect }: Props) {
  const { peak_flops, bandwidth, label } = target;
  const dots = useMemo(() => dotsOf(tree), [tree]);

  const options = useCallback(
    (width: number, height: number) => {
      const ridge = peak_flops / bandwidth;
      const intensities = [ridge, ...dots.map(({ intensity }) => intensity)];
      const speeds = [peak_flops, ...dots.map(({ flops_per_s }) => flops_per_s)];
      const across: [number, number] = [Math.min(...intensities) / 3, Math.max(...intensities) * 5];
      const up: [number, number] = [Math.min(...speeds, across[0] * bandwidth) / 2, Math.max(...speeds) * 3];
      const roof = [across[0], ridge, across[1]].map((x) => [x, Math.min(peak_flops, x * bandwidth)]);
      const longest = dots[0]?.forecast_s ?? 1;
      const position = { x: "intensity", y: "flops_per_s" };
      const radius = ({ forecast_s }: Dot) => 2.5 + Math.min(8, width / 50) * Math.sqrt(forecast_s / longest);
      const colour = ({ intensity }: Dot) => (intensity < ridge ? MEMORY_BOUND : COMPUTE_BOUND);
      const tickFormat = (value: number) =>
        quantity(value, "")
          .replace(/\.0+ /, " ")
          .trim()
          .replace(/(\.\d*[1-9])0+$/, "$1");
      return {
        marginLeft: 44,
        marginTop: 24,
        marginBottom: 36,
        marginRight: 12,
        x: {
          type: "log" as const,
          domain: across,
          ticks: powersOfTen(across, (width - 56) / 36),
          tickFormat: (value: number) => (value < 1 ? value.toPrecision(1) : tickFormat(value)),
          label: "FLOPs a byte moved",
          grid: true,
        },
        y: {
          type: "log" as const,
          domain: up,
          ticks: powersOfTen(up, (height - 60) / 18),
          tickFormat,
          label: "FLOP/s",
          grid: true,
        },
        r: { type: "identity" as const },
        color: { type: "identity" as const },
        marks: [
          line(roof, { strokeWidth: 1.5 }),
          text([[across[1], peak_flops]], {
            text: () => quantity(peak_flops, "FLOP/s"),
            textAnchor: "end",
            dy: -9,
          }),
          dot(dots, {
            ...position,
            r: radius,
            fill: colour,
            stroke: colour,
            fillOpacity: 0.45,
            strokeWidth: 1,
          }),
          dot(
            dots.filter(({ node }) => node === selected),
            { ...position, r: (datum: Dot) => radius(datum) + 3, strokeWidth: 2 },
          ),
        ],
      };
    },
    [dots, peak_flops, bandwidth, selected],
  );

  const describe = ({ node, intensity, flops_per_s, forecast_s }: Dot) =>
    [
      pathOf(node),
      `~${duration(forecast_s)}, ${share(forecast_s, tree.root.cost.forecast_s ?? 0)} of time`,
      `~${quantity(flops_per_s, "FLOP/s")}, ${quantity(intensity, "").trim()} a byte`,
    ].join("\n");

  if (!dots.length) return <p class="empty">No layer does any arithmetic.</p>;
  return (
    <>
      <Chart<Dot>
        label={`Roofline for ${label}`}
        options={options}
        points={dots}
        start={dots.find(({ node }) => node === selected)}
        at={({ intensity, flops_per_s }) => ({ x: intensity, y: flops_per_s })}
        describe={describe}
        caption={`Forecast for ${label}. A larger dot takes more of the time.`}
        onPick={({ node }) => onSelect(node, true)}
      />
      <ul class="legend">
        <li>
          <span class="swatch" style={{ "--hue": MEMORY_BOUND }} />
          Memory roof, {quantity(bandwidth, "B/s")}
        </li>
        <li>
          <span class="swatch" style={{ "--hue": COMPUTE_BOUND }} />
          Arithmetic roof
        </li>
      </ul>
    </>
  );
}
