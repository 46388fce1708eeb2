/** Small controls that several parts of the panel use. */
import type { ComponentChildren } from "preact";
import type { FileLine } from "../src/protocol";
import { reveal } from "./host";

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

/** "model.py:12" */
export function nameOf({ uri, line }: FileLine): string {
  return `${decodeURIComponent(uri.slice(uri.lastIndexOf("/") + 1))}:${line + 1}`;
}

export function PlaceLink({ place }: { place: FileLine | null }) {
  return place && <Link onClick={() => reveal(place)}>{nameOf(place)}</Link>;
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
