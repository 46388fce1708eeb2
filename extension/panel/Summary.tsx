/** What a newcomer reads first: the three costliest things, the totals, and what the figures rest on. */
import type { View } from "../src/protocol";
import { CostRow, Growth, Link } from "./controls";
import { costliest } from "./costliest";
import { reveal, run } from "./host";
import type { Metric } from "./metrics";
import { Remarks } from "./Remarks";
import type { Node, Tree } from "./tree";
import { count, duration, quantity, size } from "./units";

function Totals({ view }: { view: View }) {
  const { total, memory, target, measurement, uncounted, baseline, sureness, fit } = view;
  const least = uncounted.length ? "at least " : "";
  const growth = baseline?.growth;
  const figures = [
    [count(total.params), "params", growth?.params],
    memory && !view.run && [size(memory.peak_bytes), "peak", growth?.peak],
    [least + quantity(total.flops, "FLOPs"), "", growth?.flops],
    [least + quantity(total.macs, "MACs"), "", growth?.macs],
    target &&
      total.forecast_s !== null && [
        `${least}~${duration(total.forecast_s)}`,
        `on ${target.label}`,
        growth?.time,
      ],
    fit?.largest_batch === 0 ? ["No batch", "fits"] : null,
    fit?.largest_batch
      ? [`Batch ${fit.largest_batch.toLocaleString("en")}`, "is the largest that fits"]
      : null,
    view.run?.rate ? [view.run.rate, ""] : null,
    measurement &&
      total.measured_s !== null && [duration(total.measured_s), `measured on ${measurement.device}`],
  ];
  return (
    <section>
      <h2>{view.run ? view.name : view.train ? "One training step" : "One call"}</h2>
      <ul class="totals" aria-label="Totals">
        {figures.map(
          (figure) =>
            figure && (
              <li key={figure.join()}>
                <b>{figure[0]}</b> {figure[1]} <Growth text={figure[2]} since={baseline?.label} />
              </li>
            ),
        )}
      </ul>
      <Measurement view={view} />
      {sureness && (
        <p class="notes" title={sureness.text}>
          The forecast: {sureness.brief}
        </p>
      )}
      {target && !target.is_calibrated && (
        <p class="notes warning">
          Until the target is <Link onClick={() => run("calibrate")}>calibrated</Link>, times are absent or
          provisional.
        </p>
      )}
    </section>
  );
}

function Measurement({ view: { measurement } }: { view: View }) {
  if (!measurement) return null;
  const { stale, final, runs, spread_s } = measurement;
  const state = stale ? "Measured before the last change" : final ? "Measured" : "Measuring";
  return (
    <p
      class={`measurement notes ${stale ? "warning" : ""}`}
    >{`${state}: median of ${runs} ${runs === 1 ? "run" : "runs"}, spread ${duration(spread_s)}`}</p>
  );
}

function kindOf({ layer, children, count, parent }: Node): string {
  if (!parent) return "outside its layers";
  const kind = layer.description.split(" ")[0] + (count > 1 ? ` ×${count}` : "");
  return children.length ? `${kind}, without its layers` : kind;
}

interface Props {
  view: View;
  tree: Tree | undefined;
  metric: Metric;
  onSelect(node: Node, reveal: boolean): void;
  onWhatIf(): void;
}

export function Summary({ view, tree, metric, onSelect, onWhatIf }: Props) {
  const things = tree ? costliest(view, tree, metric.of) : [];
  const isShort = view.fit?.verdict === "does not fit" || view.fit?.verdict === "marginal";
  return (
    <div class="summary">
      {isShort && (
        <p class="notes">
          <Link onClick={onWhatIf}>What would make it fit?</Link>
        </p>
      )}
      {things.length > 0 && (
        <section>
          <h2>
            Costliest {things[0]?.node ? "layers" : "lines"}, by {metric.basis}
          </h2>
          <ol class="lines costliest">
            {things.map(({ name, node, place, value }) => (
              <CostRow
                key={`${name}${place?.line}`}
                name={name}
                place={node ? null : place}
                remark={node && kindOf(node)}
                metric={metric}
                value={value}
                whole={metric.of(view.total) ?? 0}
                onClick={() => (node ? onSelect(node, true) : reveal(place))}
              />
            ))}
          </ol>
          {view.train && <p class="notes">Each includes its backward.</p>}
        </section>
      )}
      {tree && <Totals view={view} />}
      <Remarks view={view} />
    </div>
  );
}
