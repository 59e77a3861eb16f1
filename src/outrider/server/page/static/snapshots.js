// Arithmetic on the engines' snapshots.

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Several engines as one, or null for none. Their counts add up, and their costs are averaged. */
export function merged(snapshots) {
  if (!snapshots.length) return null;
  const added = (part) => snapshots.reduce((total, each) => combined(total, each[part], 1), {});
  const mean = (_, row) => sum(snapshots.map((each) => each.pass_seconds[row])) / snapshots.length;
  return {
    load: added("load"),
    totals: added("totals"),
    pass_seconds: snapshots[0].pass_seconds.map(mean),
  };
}

/** What an engine has counted since an earlier snapshot, or in all if there is none. */
export function since(snapshot, earlier) {
  if (!earlier) return snapshot;
  return { ...snapshot, totals: combined(snapshot.totals, earlier.totals, -1) };
}

function combined(first, second, sign) {
  const entries = Object.entries(second).map(([key, value]) => [
    key,
    typeof value === "number"
      ? (first[key] ?? 0) + sign * value
      : combined(first[key] ?? {}, value, sign),
  ]);
  return { ...first, ...Object.fromEntries(entries) };
}
