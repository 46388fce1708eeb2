import { execFileSync } from "node:child_process";
import { expect, test } from "vitest";
import { count, duration, quantity, share, size } from "../../extension/panel/units";
import { python } from "./paths";

const IN_PYTHON = `
import json, sys
from floplens.render.units import count, duration, quantity, share, size
rows = [[count(v), quantity(v, "MACs"), size(v), duration(v / 1e9), share(v, 40000)] for v in json.load(sys.stdin)]
print(json.dumps(rows))
`;

test("the panel writes every number as the lenses do", () => {
  const edges = [0, 1, 39, 40, 999, 999.5, 1000, 1023, 1024, 9994, 9995, 99_950, 999_499, 999_500];
  const exactHalves = Array.from({ length: 900 }, (_, index) => [
    128 * index,
    125 * index,
    2 ** 17 * index,
  ]).flat();
  const spread = Array.from({ length: 400 }, (_, index) => Math.round(1.1 ** index));
  const values = [...edges, ...exactHalves, ...spread];

  const expected = JSON.parse(
    execFileSync(python, ["-c", IN_PYTHON], { input: JSON.stringify(values), encoding: "utf8" }),
  );

  expect(
    values.map((v) => [count(v), quantity(v, "MACs"), size(v), duration(v / 1e9), share(v, 40_000)]),
  ).toEqual(expected);
});
