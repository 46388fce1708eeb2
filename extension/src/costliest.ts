/** Picks the few lines that dominate a model. */
import type { LineCosts, View } from "./protocol";

const MOST_LINES = 3;
const LEAST_SHARE = 0.1;

export function costliestLines({ lines, total }: Pick<View, "lines" | "total">): LineCosts[] {
  return lines
    .filter(({ own }) => own.flops > 0 && own.flops >= LEAST_SHARE * total.flops)
    .sort((a, b) => b.own.flops - a.own.flops)
    .slice(0, MOST_LINES);
}
