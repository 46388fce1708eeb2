/** The parts of the summary that unfold: what the figures rest on, what has changed, and advice. */
import type { ComponentChildren } from "preact";
import type { Change, Remark, ShownRun, View } from "../src/protocol";
import { Link, PlaceLink } from "./controls";
import { reveal, run } from "./host";
import { count, quantity } from "./units";

const MOST_CHANGES = 100;

const several = (n: number, one: string, many = `${one}s`) => `${n} ${n === 1 ? one : many}`;

interface FoldedProps {
  kind: string;
  summary: string;
  isOpen?: boolean;
  children: ComponentChildren;
}

function Folded({ kind, summary, isOpen, children }: FoldedProps) {
  return (
    <details class={`notes ${kind}`} open={isOpen}>
      <summary>{summary}</summary>
      <ul>{children}</ul>
    </details>
  );
}

function List({ remarks, ...folded }: Omit<FoldedProps, "children"> & { remarks: Remark[] }) {
  if (!remarks.length) return null;
  return (
    <Folded {...folded}>
      {remarks.map(({ message, place }) => (
        <li key={`${message}${place?.line}`}>
          {message} <PlaceLink place={place} />
        </li>
      ))}
    </Folded>
  );
}

function WholeRun({ shown }: { shown: ShownRun }) {
  return (
    <>
      {shown.facts.length > 0 && (
        <Folded kind="facts" summary="The whole run" isOpen>
          {shown.facts.map(({ name, text }, at) => (
            <li key={text}>
              <b>{name}</b> {text}{" "}
              {!at && shown.place && <Link onClick={() => reveal(shown.place)}>Go there</Link>}
            </li>
          ))}
        </Folded>
      )}
      <p class="notes">
        <Link onClick={() => run("dryRun")}>Run again</Link> ·{" "}
        <Link onClick={() => run("showDryRunOutput")}>Output</Link>
      </p>
    </>
  );
}

function gains({ params, flops }: Change): string {
  const signed = (value: number, shown: string) => value && `${value > 0 ? "+" : "−"}${shown}`;
  return [
    signed(flops, quantity(Math.abs(flops), "FLOPs")),
    signed(params, `${count(Math.abs(params))} params`),
  ]
    .filter(Boolean)
    .join(", ");
}

function Changes({ view: { baseline, pinned } }: { view: View }) {
  const changes = baseline?.changes ?? [];
  const state = baseline?.obstacle && `Not compared with ${baseline.label}. ${baseline.obstacle}`;
  return (
    <>
      {baseline && changes.length > 0 && (
        <Folded kind="changes" summary={`${several(changes.length, "change")} since ${baseline.label}`}>
          {changes.slice(0, MOST_CHANGES).map((change) => (
            <li key={`${change.status}${change.label}${change.description}${change.flops}`}>
              {change.place ? <Link onClick={() => reveal(change.place)}>{change.label}</Link> : change.label}
              {change.times > 1 && ` ×${change.times}`} {change.status}: {change.description}{" "}
              <b>{gains(change)}</b>
            </li>
          ))}
        </Folded>
      )}
      {state && <p class="notes">{state}</p>}
      {pinned && (
        <p class="notes">
          A baseline is pinned. <Link onClick={() => run("unpinBaseline")}>Unpin</Link>
        </p>
      )}
    </>
  );
}

const placeless = (message: string): Remark => ({ message, place: null });

export function Remarks({ view }: { view: View }) {
  const { scenario, run, error, fit } = view;
  // A run that has figures in spite of its error has guessed its data.
  const doubts = [...(error && view.status === "ok" ? [error] : []), ...(run?.doubts ?? [])];
  const assumed = [
    ...view.uncounted.map((name) => placeless(`Not counted: ${name}`)),
    ...view.assumptions.filter(({ message }) => !doubts.some((doubt) => doubt.message === message)),
  ];
  const counted = [
    placeless(scenario.model),
    ...scenario.sources.map(({ message, place }) => ({ message: `From ${message}`, place })),
    ...scenario.preparation.map((step) => placeless(`Set-up: ${step}`)),
    ...(fit?.details ? [placeless(fit.details)] : []),
  ];
  const advice = several(view.advice.length, "piece of advice", "pieces of advice");
  return (
    <section>
      <List kind="doubts" summary="Why it may need more" remarks={doubts} isOpen />
      <List kind="assumed" summary="Assumed or not counted" remarks={assumed} isOpen />
      <Changes view={view} />
      <List kind="advice" summary={advice} remarks={view.advice} />
      <List
        kind="measured"
        summary="About the measurement"
        remarks={view.measurement?.notes.map(placeless) ?? []}
      />
      {run ? (
        <WholeRun shown={run} />
      ) : (
        <List kind="counted" summary="What was counted" remarks={counted} isOpen />
      )}
    </section>
  );
}
