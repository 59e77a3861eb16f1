// What the page calls each source of tokens, and the legend of their marks.

import { $, html } from "./dom.js";

const NAMES = {
  target: "Target model",
  lookup: "N-gram lookup",
  model: "Draft model",
  head: "Draft head",
};
// The page sends no prediction and no grammar, so these drafters never propose tokens for it.
const IDLE = ["prediction", "grammar"];

let kinds = new Map();

/** The target's own tokens have no drafter. */
export const kindOf = (drafter) => (drafter === null ? "target" : (kinds.get(drafter) ?? "custom"));
export const nameOf = (drafter) => NAMES[kindOf(drafter)] ?? drafter;

export function learnDrafters(drafters) {
  kinds = new Map(Object.entries(drafters));
  const active = [...kinds.keys()].filter((drafter) => !IDLE.includes(kindOf(drafter)));
  const samples = [...active, null].map((drafter) =>
    html("span", { class: "sample", "data-origin": kindOf(drafter) }, nameOf(drafter)),
  );
  if (active.length) samples.push(html("span", { class: "sample rejection" }, "Rejected drafts"));
  $("#legend").replaceChildren(...samples.map((sample) => html("li", {}, sample)));
}
