/** The user's lines, ranked by their own cost. */
import type { FileLine, View } from "../src/protocol";
import { CostRow, Picker } from "./controls";
import { reveal, useKept } from "./host";
import { type Metric, type MetricName, yardstickOf } from "./metrics";
import { samePlace } from "./tree";

const MOST_LINES = 50;
const RANKINGS = ["flops", "time", "memory", "macs"] as const;

interface Props {
  view: View;
  metrics: Record<MetricName, Metric>;
  cursor: FileLine | undefined;
}

export function CostliestLines({ view, metrics, cursor }: Props) {
  const [picked, setBy] = useKept<MetricName | undefined>("lines", undefined);
  const by = picked ?? yardstickOf(view);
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
        <h2 title="Each without the lines of yours that it calls">
          {by === "time" ? metric.explanation : "Own cost"}
        </h2>
        <Picker<MetricName>
          label="Rank by"
          value={by}
          options={RANKINGS.map((name) => [name, metrics[name].label] as const)}
          onPick={setBy}
        />
      </div>
      <ol class="lines">
        {ranked.map(({ place, text, calls, value }) => (
          <CostRow
            key={`${place.uri}:${place.line}`}
            name={text}
            place={place}
            remark={calls > 1 ? `· ${calls} runs` : undefined}
            metric={metric}
            value={value}
            whole={whole}
            isCurrent={samePlace(place, cursor)}
            onClick={() => reveal(place)}
          />
        ))}
        {!ranked.length && <li class="empty">No line has any of this cost.</li>}
      </ol>
    </>
  );
}
