/** Draws an Observable Plot at the size of its box. The pointer or the arrow keys choose a point, which is told beneath. */
// biome-ignore-all lint/a11y/noNoninteractiveTabindex: the chart takes the keys itself.
import { type Plot, type PlotOptions, plot } from "@observablehq/plot";
import { useLayoutEffect, useState } from "preact/hooks";
import { useSize } from "./useSize";

/** The chart is drawn again when this function changes. */
type Options = (width: number, height: number) => PlotOptions;

function usePlot(options: Options) {
  const { ref, width, height } = useSize();
  const [drawn, setDrawn] = useState<Plot>();
  useLayoutEffect(() => {
    if (!width || !height) return;
    const chart = plot({ width, height, ...options(width, height) });
    // The content security policy forbids Plot's inline style sheet; figures.css has the rules.
    chart.querySelector("style")?.remove();
    chart.setAttribute("aria-hidden", "true");
    ref.current?.prepend(chart);
    setDrawn(() => chart);
    return () => chart.remove();
  }, [options, width, height]);
  return { ref, drawn };
}

/** For figures that a table beside it also has. */
export function Picture({ label, options }: { label: string; options: Options }) {
  return <div ref={usePlot(options).ref} class="chart" role="img" aria-label={label} />;
}

interface Props<T> {
  label: string;
  options: Options;
  /** In the order in which the arrow keys go through them. */
  points: T[];
  /** Where the keys start, if not at the first. */
  start?: T;
  /** A bar ends at `x2`, in the lane that `y` names. */
  at(point: T): { x: number; x2?: number; y: number | string };
  /** The pointer's height does not count. */
  isCurve?: boolean;
  describe(point: T): string;
  /** What is said beneath it while no point is chosen. */
  caption: string;
  onPick(point: T): void;
}

export function Chart<T>({
  label,
  options,
  points,
  start,
  at,
  isCurve,
  describe,
  caption,
  onPick,
}: Props<T>) {
  const { ref, drawn } = usePlot(options);
  const [chosen, choose] = useState<T>();
  const index = chosen === undefined ? -1 : points.indexOf(chosen);
  const current = points[index];

  function boxOf(point: T) {
    const [{ x, x2 = x, y }, across, up] = [at(point), drawn?.scale("x"), drawn?.scale("y")];
    return {
      left: across?.apply(x),
      right: across?.apply(x2),
      middle: up?.apply(y) + (up?.bandwidth ?? 0) / 2,
    };
  }
  function nearest(among: T[], x: number, y: number): T | undefined {
    const distances = among
      .map(boxOf)
      .map(({ left, right, middle }) =>
        Math.hypot(Math.max(left - x, x - right, 0), (y - middle) * (isCurve ? 0.01 : 1)),
      );
    return among[distances.indexOf(distances.reduce((a, b) => Math.min(a, b), Number.POSITIVE_INFINITY))];
  }
  function under({ clientX, clientY }: MouseEvent): T | undefined {
    const { left = 0, top = 0 } = ref.current?.getBoundingClientRect() ?? {};
    return nearest(points, clientX - left, clientY - top);
  }

  function inNextLane(step: number): T | undefined {
    const lanes = [...new Set(points.map((point) => at(point).y))];
    if (!current || typeof lanes[0] !== "string") return points[index + step];
    const lane = lanes[lanes.indexOf(at(current).y) + step];
    const { left, middle } = boxOf(current);
    return nearest(
      points.filter((point) => at(point).y === lane),
      left,
      middle,
    );
  }
  function onKeyDown(event: KeyboardEvent) {
    const page = Math.ceil(points.length / 10);
    const move = {
      ArrowRight: () => points[index + 1],
      ArrowLeft: () => points[index - 1],
      ArrowDown: () => inNextLane(1),
      ArrowUp: () => inNextLane(-1),
      PageDown: () => points[Math.min(index + page, points.length - 1)],
      PageUp: () => points[Math.max(index - page, 0)],
      Home: () => points[0],
      End: () => points.at(-1),
    }[event.key];
    if (move) {
      event.preventDefault();
      choose(move() ?? current ?? start ?? points[0]);
    } else if (event.key === "Enter" && current) onPick(current);
  }

  const box = current && drawn && boxOf(current);
  return (
    <>
      <div
        ref={ref}
        class="chart"
        role="application"
        aria-label={`${label}. The arrow keys choose a point, and Enter goes to its line`}
        tabIndex={0}
        onFocus={() => choose(current ?? start ?? points[0])}
        onBlur={() => choose(undefined)}
        onKeyDown={onKeyDown}
        onPointerMove={(event) => choose(under(event))}
        onPointerLeave={() => document.activeElement === ref.current || choose(undefined)}
        onClick={(event) => {
          const point = under(event);
          choose(point);
          if (point) onPick(point);
        }}
      >
        {box && (
          <span
            class="marker"
            style={{ left: `${box.left}px`, top: `${box.middle}px`, width: `${box.right - box.left}px` }}
          />
        )}
      </div>
      <p class={current ? "readout" : "readout quiet"} aria-live="polite">
        {current ? describe(current) : caption}
      </p>
    </>
  );
}
