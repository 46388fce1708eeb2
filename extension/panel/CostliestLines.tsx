/** The user's lines, ranked by their own cost. */
import type { FileLine, View } from "../src/protocol";
import { nameOf, Picker, ShareBar } from "./controls";
import { reveal, useKept } from "./host";
import type { Metric, MetricName } from "./metrics";
import { samePlace } from "./tree";
import { share } from "./units";

const MOST_LINES = 50;
const RANKINGS = ["flops", "time", "memory", "macs"] as const;

interface Props {
  view: View;
  metrics: Record<MetricName, Metric>;
  cursor: FileLine | undefined;
}

export function CostliestLines({ view, metrics, cursor }: Props) {
  const [by, setBy] = useKept<MetricName>("lines", "flops");
  const metric = metrics[by];
  const ranked = view.lines
    .map((line) => ({ ...line, value: metric.of(line.own) ?? 0 }))
    .filter(({ value }) => value > 0)
    .sort((a, b) => b.value - a.value)
    .slice(0, MOST_LINES);
  const whole = (metric.addsUp ? metric.of(view.total) : ranked[0]?.value) ?? 0;
  return (
    <>
      <div class="toolbar">
        <span class="quiet">Each line's own cost</span>
        <Picker
          label="Rank by"
          value={by}
          options={RANKINGS.map((name) => [name, metrics[name].label] as const)}
          onPick={setBy}
        />
      </div>
      <ol class="lines">
        {ranked.map(({ place, text, calls, value }) => (
          <li key={`${place.uri}:${place.line}`}>
            <button
              type="button"
              title={text.trim()}
              aria-current={samePlace(place, cursor)}
              onClick={() => reveal(place)}
            >
              <code>{text.trim()}</code>
              <span class="quiet">
                {nameOf(place)}
                {calls > 1 && ` ×${calls}`}
              </span>
              <span class="figure">
                <ShareBar part={value} whole={whole} />
                <span>
                  {metric.full(value)}
                  {metric.addsUp && ` · ${share(value, whole)}`}
                </span>
              </span>
            </button>
          </li>
        ))}
        {!ranked.length && <li class="empty">No line has any of this cost.</li>}
      </ol>
    </>
  );
}
