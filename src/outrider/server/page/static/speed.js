// The line of figures under a reply.

import { html } from "./dom.js";
import { plural, rate, times } from "./format.js";

const figure = (value, unit) => html("span", {}, html("b", {}, value), ` ${unit} `);

/** Returns the figures of a finished reply, from its last event. */
export function finalSpeed({ timings, speculation, finish }) {
  const figures = [html("span", {}, `${plural(timings.predicted_n, "token")} `)];
  if (timings.predicted_per_second)
    figures.unshift(figure(rate(timings.predicted_per_second), "tokens/s"));
  if (timings.draft_n) {
    figures.push(
      figure(`${timings.draft_n_accepted} of ${timings.draft_n}`, "drafts accepted"),
      figure(speculation.tokens_per_step.toFixed(1), "tokens per step"),
    );
  }
  if (finish === "length") figures.push(html("span", {}, "cut off at the limit "));
  return figures;
}

export function estimatedGain({ timings, speculation }) {
  return timings.draft_n ? [figure(times(speculation.estimated_gain), "estimated gain")] : [];
}

/** Measures a reply as it streams. As on the server, the rate leaves out the first token. */
export class Speedometer {
  tokens = 0;
  #first = null;
  #seconds = 0;

  note(event) {
    this.#first ??= event.seconds;
    this.#seconds = event.seconds - this.#first;
    this.tokens += event.tokens.length;
  }

  figures() {
    const total = html("span", {}, `${plural(this.tokens, "token")} `);
    return this.#seconds
      ? [figure(rate((this.tokens - 1) / this.#seconds), "tokens/s"), total]
      : [total];
  }
}
