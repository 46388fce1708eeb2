/** The figures by which layers and lines can be ranked. */
import type { Cost, View } from "../src/protocol";
import { count, duration, quantity, share, size } from "./units";

export type MetricName = "flops" | "time" | "params" | "memory" | "macs";

export interface Metric {
  name: MetricName;
  label: string;
  /** What a share is of. */
  whole: string;
  /** What a ranking is by. A time names its device. */
  basis: string;
  explanation: string;
  /** Whether a layer's figure includes its children's. */
  addsUp: boolean;
  of(cost: Cost): number | null;
  /** Under a heading that gives the unit. */
  brief(value: number): string;
  full(value: number): string;
}

/** One column never mixes measured times with forecasts, which may be for another device. */
function time({ measurement, target, total }: View): Metric {
  const measured = measurement !== null && !measurement.stale && total.measured_s !== null;
  const device = measured ? measurement.device : (target?.label ?? "the target");
  const format = (seconds: number) => `${measured ? "" : "~"}${duration(seconds)}`;
  return {
    name: "time",
    label: "Time",
    whole: "time",
    basis: `time on ${device}`,
    explanation: `${measured ? "Measured on" : "Forecast for"} ${device}`,
    addsUp: true,
    of: (cost) => (measured ? cost.measured_s : cost.forecast_s),
    brief: format,
    full: (seconds) => `${format(seconds)} on ${device}`,
  };
}

function operations(name: "flops" | "macs", label: string, explanation: string): Metric {
  const brief = (value: number) => quantity(value, "").trim();
  return {
    name,
    label,
    whole: label,
    basis: label,
    explanation,
    addsUp: true,
    of: (cost) => cost[name],
    brief,
    full: (value) => quantity(value, label),
  };
}

/** In the order in which columns appear as the panel widens. */
export function metricsOf(view: View): Record<MetricName, Metric> {
  return {
    flops: operations(
      "flops",
      "FLOPs",
      "Floating-point operations: two for each MAC, plus all other arithmetic",
    ),
    time: time(view),
    params: {
      name: "params",
      label: "Params",
      whole: "params",
      basis: "params",
      explanation: "Parameters, shared ones once",
      addsUp: true,
      of: (cost) => cost.params,
      brief: count,
      full: (value) => `${count(value)} params`,
    },
    memory: {
      name: "memory",
      label: "Memory",
      whole: "outputs",
      basis: "the memory of the output",
      explanation: "The memory of the output",
      addsUp: false,
      of: (cost) => cost.output_bytes,
      brief: size,
      full: (value) => `${size(value)} of output`,
    },
    macs: operations("macs", "MACs", "Multiply-accumulates of matrix products, convolutions and attention"),
  };
}

/** "22% of FLOPs" */
export function shareOf(metric: Metric, value: number, whole: number): string {
  return `${share(value, whole)} of ${metric.whole}`;
}

/** That which the editor's hints and bars go by. */
export function yardstickOf({ yardstick }: View): MetricName {
  return yardstick === "flops" ? "flops" : "time";
}

export function summarise(cost: Cost, metrics: Metric[]): string {
  return metrics
    .flatMap((metric) => {
      const value = metric.of(cost);
      return value ? [metric.full(value)] : [];
    })
    .join(" · ");
}
