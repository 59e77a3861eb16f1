// The planner's panels, each drawn from one snapshot of an engine's counters.

import { Plot, caption, pair, roundUp, rows, stack } from "./charts.js";
import { count, milliseconds, percent, plural, rate, times } from "./format.js";
import { nameOf } from "./origins.js";
import { sum } from "./snapshots.js";

const LEAST_POSITIONS = 8;
const stepsIn = (totals) => sum(Object.values(totals.steps_by_rows));

export function figures({ totals }) {
  const tokens = totals.step_replies + totals.kept;
  const verified = sum(Object.values(totals.verified_at));
  const accepted = sum(Object.values(totals.accepted_at));
  return [
    ["tokens/s, decode", tokens ? rate(tokens / totals.seconds) : "–"],
    ["tokens per step", tokens ? (tokens / totals.step_replies).toFixed(2) : "–"],
    ["acceptance rate", verified ? percent(accepted, verified) : "–"],
  ].map(pair);
}

export function costs({ pass_seconds: all, totals }) {
  if (!all.length) return [caption("This is measured only when speculation is on.")];
  const used = all.map((_, index) => totals.steps_by_rows[index + 1] ?? 0);
  const xMax = [16, 32].find((most) => !sum(used.slice(most))) ?? all.length;
  const curve = all.slice(0, xMax);
  const top = roundUp(Math.max(...curve));
  const atBatchSize = (index) => `${plural(index + 1, "token")}: ${milliseconds(curve[index])}`;
  const plot = new Plot({
    xMax,
    top,
    tick: (value) => `${Number((1000 * value).toPrecision(3))} ms`,
    description: [0, 1, 3, 7, 15].map(atBatchSize).join(", "),
  });
  const heights = used.slice(0, xMax).map((steps) => (top * steps) / Math.max(...used, 1));
  plot.columns(heights, "usage", (index) => plural(used[index], "step")).curve(curve, atBatchSize);
  const ratio = times(curve[7] / curve[0]);
  const words =
    `A pass over 8 tokens takes ${ratio} as long as 1. Bars count the steps of each size.`;
  return [plot.element, caption(words)];
}

export function acceptance({ totals }, reasonsInWords) {
  const verified = Object.values(totals.verified_at);
  const accepted = Object.values(totals.accepted_at);
  const reached = verified.filter(Boolean).length;
  const atPosition = (index) =>
    `Position ${index + 1}: ${accepted[index]} of ${verified[index]} accepted`;
  const shares = verified.slice(0, reached).map((total, index) => accepted[index] / total);
  const plot = new Plot({
    xMax: Math.max(reached, LEAST_POSITIONS),
    top: 1,
    tick: (value) => percent(value, 1),
    description: shares.map((_, index) => atPosition(index)).join(", ") || "No drafts yet",
  });
  plot.columns(shares, "column-bar", atPosition);
  const lines = Object.entries(totals.verified_by)
    .filter(([, total]) => total)
    .map(([drafter, total]) => [
      nameOf(drafter),
      `${count(totals.accepted_by[drafter])} of ${count(total)} accepted`,
    ]);
  return [
    plot.element,
    reached ? rows(lines) : caption("No drafts yet."),
    ...whyNoDrafts(totals.stood_down, reasonsInWords),
  ];
}

/** Gives the commonest reason, apart from requests that opted out, as the race's plain run does. */
function whyNoDrafts({ speculation_off: _, ...reasons }, inWords) {
  const [commonest, steps] = Object.entries(reasons).sort((a, b) => b[1] - a[1])[0] ?? [];
  return steps ? [caption(`Usual reason for no drafts: ${inWords[commonest]}.`)] : [];
}

export function time({ totals }) {
  const steps = stepsIn(totals);
  if (!steps) return [caption("No steps yet. Send a prompt, and this fills in.")];
  const { seconds, draft_seconds: drafting, verify_seconds: pass, plain_seconds: plain } = totals;
  const parts = [
    { label: "Forward pass, without drafts", value: plain, fill: "solid" },
    { label: "Verifying draft tokens", value: Math.max(pass - plain, 0), fill: "hatched" },
    { label: "Drafting and planning", value: drafting, fill: "dotted" },
    {
      label: "Sampling and the rest",
      value: Math.max(seconds - pass - drafting, 0),
      fill: "faint",
    },
  ];
  return stack(parts, (value) => milliseconds(value / steps));
}

export function load({ load: now, totals }) {
  const free = Math.max(now.pool_tokens - now.held_tokens - now.idle_tokens, 0);
  const parts = [
    { label: "KV cache in use", value: now.held_tokens, fill: "solid" },
    { label: "Prefix cache", value: now.idle_tokens, fill: "hatched" },
    { label: "Free", value: free, fill: "faint" },
  ];
  const hits = totals.prompt_tokens ? percent(totals.cached_tokens, totals.prompt_tokens) : "–";
  return [
    rows([
      ["Requests", `${now.running} of ${now.places} running, ${now.waiting} waiting`],
      ["Prefix cache hit rate", hits],
    ]),
    ...stack(parts, (value) => `${count(value)} tokens`),
  ];
}
