/** Numbers as people read them, digit for digit as server/floplens/units.py writes them in the lenses. */

/** Python rounds an exact half to the even digit, and JavaScript rounds it up. Sizes in bytes often land on one. */
function fixed(value: number, decimals: number): string {
  const isHalf = Math.abs(value * 2 ** (decimals + 1)) % 2 === 1;
  const scale = 10 ** decimals;
  return (isHalf ? (2 * Math.round((value * scale) / 2)) / scale : value).toFixed(decimals);
}

/** Three significant digits, and the prefix that goes with them. */
function scaled(amount: number, step: number, prefixes: string[]): [string, string] {
  let [value, index] = [amount, 0];
  for (; Math.abs(value) >= 999.5 && index < prefixes.length - 1; index++) value /= step;
  const prefix = prefixes[index] ?? "";
  if (index === 0 && Number.isInteger(value)) return [String(value), prefix];
  return [fixed(value, Math.abs(value) >= 99.95 ? 0 : Math.abs(value) >= 9.995 ? 1 : 2), prefix];
}

/** 25.6M, 8.03B */
export function count(value: number): string {
  return scaled(value, 1000, ["", "K", "M", "B", "T"]).join("");
}

/** 4.09 GMACs */
export function quantity(value: number, unit: string): string {
  return scaled(value, 1000, ["", "K", "M", "G", "T", "P", "E"]).join(" ") + unit;
}

/** 1.20 GiB */
export function size(bytes: number): string {
  return scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]).join(" ");
}

/** 4.10 ms */
export function duration(seconds: number): string {
  return scaled(Number((seconds * 1e6).toFixed(6)), 1000, ["µs", "ms", "s"]).join(" ");
}

/** 15%, 2.4%, <0.1% */
export function share(part: number, whole: number): string {
  const percent = whole ? (100 * part) / whole : 0;
  if (percent > 0 && percent < 0.1) return "<0.1%";
  return `${fixed(percent, percent > 0 && percent < 9.95 ? 1 : 0)}%`;
}

/** +3.1%, −50%, 12.0-fold; empty if they are the same. */
export function growth(before: number, after: number): string {
  if (after === before) return "";
  if (!before) return "was 0";
  if (after >= 10 * before) return `${count(after / before)}-fold`;
  return `${after > before ? "+" : "−"}${share(Math.abs(after - before), before)}`;
}
