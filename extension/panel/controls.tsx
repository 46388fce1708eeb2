/** Small controls that several parts of the panel use. */
import type { ComponentChildren } from "preact";
import type { FileLine } from "../src/protocol";
import { reveal } from "./host";
import { type Metric, shareOf } from "./metrics";

interface PickerProps<T> {
  label: string;
  value: T;
  /** Each option's value and text. */
  options: (readonly [T, string])[];
  onPick(value: T): void;
}

export function Picker<T extends string>({ label, value, options, onPick }: PickerProps<T>) {
  return (
    <select
      aria-label={label}
      title={label}
      value={value}
      onChange={(event) => onPick(event.currentTarget.value as T)}
    >
      {options.map(([option, text]) => (
        <option key={option} value={option}>
          {text}
        </option>
      ))}
    </select>
  );
}

export function Link({
  title,
  onClick,
  children,
}: {
  title?: string;
  onClick(): void;
  children: ComponentChildren;
}) {
  return (
    <button type="button" class="link" title={title} onClick={onClick}>
      {children}
    </button>
  );
}

function fileOf({ uri, cell }: FileLine): string {
  if (cell) return `cell ${cell}`;
  return decodeURIComponent(uri.replace(/[?#].*/, "").replace(/.*\//, ""));
}

/** "model.py:12" */
export function nameOf(place: FileLine): string {
  return `${fileOf(place)}:${place.line + 1}`;
}

/** Where there is little room, the file's name is cut and the line's number stays. */
function Place({ place }: { place: FileLine }) {
  return (
    <span class="place">
      <span>{fileOf(place)}</span>:{place.line + 1}
    </span>
  );
}

export function PlaceLink({ place }: { place: FileLine | null }) {
  return (
    place && (
      <Link title={nameOf(place)} onClick={() => reveal(place)}>
        <Place place={place} />
      </Link>
    )
  );
}

interface CostRowProps {
  name: string;
  place: FileLine | null;
  remark?: string;
  metric: Metric;
  value: number;
  whole: number;
  isCurrent?: boolean;
  onClick(): void;
}

/** A line or a layer in a ranking. */
export function CostRow({ name, place, remark, metric, value, whole, isCurrent, onClick }: CostRowProps) {
  return (
    <li>
      <button type="button" title={name} aria-current={isCurrent} onClick={onClick}>
        <code class={place ? undefined : "path"}>
          <bdi>{name}</bdi>
        </code>
        <span class="where quiet">
          {place && <Place place={place} />}
          {remark && <span>{remark}</span>}
        </span>
        <span class="amount">
          {metric.addsUp ? `${metric.brief(value)} · ${shareOf(metric, value, whole)}` : metric.full(value)}
        </span>
        <ShareBar part={value} whole={whole} />
      </button>
    </li>
  );
}

export function ShareBar({ part, whole }: { part: number; whole: number }) {
  return <span class="bar" style={{ width: `${whole ? Math.min(100, (100 * part) / whole) : 0}%` }} />;
}

export function Growth({ text, since }: { text: string | undefined; since?: string }) {
  if (!text) return null;
  return (
    <span class={text.startsWith("−") ? "growth less" : "growth"} title={`Since ${since ?? "the baseline"}`}>
      {text}
    </span>
  );
}
