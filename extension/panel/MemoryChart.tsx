/** Memory in use over one step, with the peak marked, and what the peak consists of. */
import { areaY, dot, lineY, ruleY, text } from "@observablehq/plot";
import { useCallback } from "preact/hooks";
import type { Memory, Moment, View } from "../src/protocol";
import { Chart } from "./Chart";
import { nameOf, PlaceLink, ShareBar } from "./controls";
import { reveal } from "./host";
import { share, size } from "./units";

export const PHASE_COLOURS = {
  forward: "var(--vscode-charts-blue)",
  backward: "var(--vscode-charts-purple)",
  optimizer: "var(--vscode-charts-green)",
};

const PARTS = {
  Weights: "weights_bytes",
  Inputs: "inputs_bytes",
  Gradients: "gradients_bytes",
  "Optimizer state": "optimizer_bytes",
  "Key-value cache": "cache_bytes",
  Activations: "activations_bytes",
  Temporaries: "temporaries_bytes",
} as const;

/** The axis and the marks of a chart of memory. The device's limit is drawn unless it would flatten the curve. */
export function memoryScale(peak_bytes: number, target: View["target"]) {
  const limits =
    target && target.memory_bytes > 0 && target.memory_bytes < 2 * peak_bytes ? [target.memory_bytes] : [];
  const top = 1.1 * Math.max(1, peak_bytes, ...limits);
  // Round steps in binary units, such as 256 MiB.
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(top / 6)));
  const ticks = Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
  const tickFormat = (bytes: number) =>
    size(bytes)
      .replace(/\.0+ /, " ")
      .replace(/(\.\d)0 /, "$1 ");
  return {
    y: { label: null, domain: [0, top], ticks, tickFormat, grid: true },
    limit: [
      ruleY(limits, { stroke: "var(--vscode-charts-red)", strokeDasharray: "4 3" }),
      text(limits, {
        y: (bytes: number) => bytes,
        text: () => target?.label,
        frameAnchor: "left",
        dx: 4,
        dy: -7,
      }),
    ],
  };
}

export function MemoryChart({ memory, target }: { memory: Memory; target: View["target"] }) {
  const { timeline, peak_bytes } = memory;
  const phases = [...new Set(timeline.map(({ phase }) => phase))];
  const highest = timeline.reduce((most, moment) => Math.max(most, moment.bytes), 0);
  const peak = timeline.filter(({ bytes }) => bytes === highest).slice(0, 1);

  const options = useCallback(
    (width: number) => {
      const isLate = (peak[0]?.row ?? 0) > (timeline.at(-1)?.row ?? 0) / 2;
      const { y, limit } = memoryScale(peak_bytes, target);
      const position = { x: "row", y: "bytes" };
      // Each phase also takes the first moment of the next, so that the areas touch.
      const stretches = phases.flatMap((phase) => {
        const moments = timeline.filter(
          (moment, index) => moment.phase === phase || timeline[index - 1]?.phase === phase,
        );
        const colour = PHASE_COLOURS[phase];
        return [
          areaY(moments, { x: "row", y1: 0, y2: "bytes", fill: colour, fillOpacity: 0.3 }),
          lineY(moments, { ...position, stroke: colour, strokeWidth: 1.2 }),
        ];
      });
      return {
        marginLeft: 58,
        marginTop: 14,
        marginBottom: 32,
        marginRight: 14,
        x: {
          label: "Operators run",
          ticks: width < 300 ? 2 : 4,
          tickFormat: (row: number) => (Number.isInteger(row) ? String(row) : ""),
        },
        y,
        marks: [
          ...stretches,
          ...limit,
          dot(peak, { ...position, r: 3.5, fill: "currentColor" }),
          text(peak, {
            ...position,
            text: () => `peak ${size(peak_bytes)}`,
            textAnchor: isLate ? "end" : "start",
            dy: -11,
          }),
        ],
      };
    },
    [memory, target],
  );

  return (
    <>
      <Chart<Moment>
        label="Memory over the step"
        options={options}
        points={timeline}
        start={peak[0]}
        at={({ row, bytes }) => ({ x: row, y: bytes })}
        isCurve
        describe={({ bytes, phase, place }) => `${size(bytes)}, ${phase}\n${place ? nameOf(place) : ""}`}
        caption="Memory in use over the step. A click goes to the line."
        onPick={({ place }) => reveal(place)}
      />
      {phases.length > 1 && (
        <ul class="legend">
          {phases.map((phase) => (
            <li key={phase}>
              <span class="swatch" style={{ "--hue": PHASE_COLOURS[phase] }} />
              {phase}
            </li>
          ))}
        </ul>
      )}
      <table class="parts">
        <caption>
          Shares of the peak, {size(peak_bytes)}
          {phases.length > 1 && `, in ${peak[0]?.phase === "optimizer" ? "the optimizer" : peak[0]?.phase}`}
          {memory.place && ", at "}
          <PlaceLink place={memory.place} />
        </caption>
        <tbody>
          {Object.entries(PARTS).map(
            ([label, key]) =>
              memory[key] > 0 && (
                <tr key={key}>
                  <th scope="row">{label}</th>
                  <td class="figure">
                    <ShareBar part={memory[key]} whole={peak_bytes} />
                    <span>{size(memory[key])}</span>
                  </td>
                  <td class="quiet">{share(memory[key], peak_bytes)}</td>
                </tr>
              ),
          )}
        </tbody>
      </table>
    </>
  );
}
