/** Keeps the answers of What if, which may take minutes, since the panel's page ends whenever it is hidden. */
import type { Asked, Question } from "./messages";
import type { Outcome, View } from "./protocol";

const MOST_KEPT = 40;

/** What an answer depends on. It is shown only while that stays the same. */
function premises(view: View): string {
  const { uri, name, scenario, train, precision, optimizer, target, total, memory, run } = view;
  const call = [scenario.model, scenario.input, scenario.preparation, run?.command];
  const figures = [total.params, total.flops, total.forecast_s, memory?.peak_bytes];
  return JSON.stringify([uri, name, call, train, precision, optimizer, target?.name, figures]);
}

export class Answers {
  private kept: (Asked & { premises: string })[] = [];

  constructor(private readonly onChange: () => void) {}

  /** The latest first. */
  about(view: View): Asked[] {
    const own = premises(view);
    return this.kept.filter((asked) => asked.premises === own);
  }

  /** It takes the place of an earlier answer to the same question, and joins one that is still awaited. */
  async ask(view: View, question: Question, answer: () => Promise<Outcome>): Promise<void> {
    const earlier = this.about(view).find(({ label }) => label === question.label);
    if (earlier && !earlier.reply) return;
    const asked: (typeof this.kept)[number] = { ...question, premises: premises(view) };
    this.kept = [asked, ...this.kept.filter((other) => other !== earlier)].slice(0, MOST_KEPT);
    this.onChange();
    asked.reply = await answer();
    this.onChange();
  }
}
