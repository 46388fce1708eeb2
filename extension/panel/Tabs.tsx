/** One row of tabs. Those for which it has no room are in a picker at its end. */
import { useSize } from "./useSize";

export const TABS = [
  "Summary",
  "Layers",
  "Lines",
  "Memory",
  "Timeline",
  "Map",
  "Roofline",
  "What if",
] as const;
export type Tab = (typeof TABS)[number];

/** Generous, since fonts differ. */
const widthOf = (tabs: readonly Tab[]) => tabs.reduce((sum, name) => sum + 7 * name.length + 12, 0);
const PICKER_PX = 84;

export function Tabs({ tab, onPick }: { tab: Tab; onPick(tab: Tab): void }) {
  const { ref, width } = useSize();
  const room = widthOf(TABS) <= width ? width : width - PICKER_PX;
  const shown = TABS.filter((_, at) => !at || widthOf(TABS.slice(0, at + 1)) <= room);
  const rest = TABS.slice(shown.length);
  const focusable = shown.includes(tab) ? tab : TABS[0];

  function onKeyDown(event: KeyboardEvent) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    const next = step && shown.at((shown.indexOf(focusable) + step) % shown.length);
    if (!next) return;
    onPick(next);
    ref.current?.querySelectorAll("button")[shown.indexOf(next)]?.focus();
  }

  return (
    <div ref={ref} class="tabs">
      <div role="tablist" onKeyDown={onKeyDown}>
        {shown.map((name) => (
          <button
            key={name}
            type="button"
            role="tab"
            aria-selected={name === tab}
            tabIndex={name === focusable ? 0 : -1}
            onClick={() => onPick(name)}
          >
            {name}
          </button>
        ))}
      </div>
      {rest.length > 0 && (
        <select
          aria-label="More tabs"
          class={rest.includes(tab) ? "current" : undefined}
          value={rest.includes(tab) ? tab : ""}
          onChange={(event) => onPick(event.currentTarget.value as Tab)}
        >
          <option value="" hidden disabled>
            More
          </option>
          {rest.map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      )}
    </div>
  );
}
