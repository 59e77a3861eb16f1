// What a race has shown. It claims no speedup that the machine's noise could explain instead.

import { html } from "./dom.js";
import { plural, seconds, times } from "./format.js";

// A time may fall short of the least possible by this share, before noise is blamed.
const TOLERANCE = 0.05;

/** `wasAlone` says that the server wrote nothing else during the two runs. */
export function judged(plain, speculative, wasAlone) {
  const identical =
    plain.text === speculative.text && plain.tokens.join() === speculative.tokens.join();
  const [headline, why] = outcome(plain, speculative, wasAlone);
  const both = `${seconds(speculative.seconds)} against ${seconds(plain.seconds)}, prompt included`;
  return [
    html("span", { class: "ratio" }, `${headline} `),
    identical
      ? html("span", { class: "same" }, `✓ Identical, all ${plural(plain.tokens.length, "token")} `)
      : html("span", { class: "error" }, "✗ The replies differ "),
    html("span", {}, both),
    ...(why ? [html("p", {}, `${why} Race again when the machine is idle.`)] : []),
  ];
}

function outcome(plain, speculative, wasAlone) {
  if (!speculative.draftsAccepted) return ["No drafts accepted, so no speedup"];
  if (!wasAlone) return ["Too busy to tell", "The server was also answering others."];
  // At best, a step that verifies drafts takes as long as a plain one.
  const mostSaved = plain.decodeSeconds * (1 - 1 / speculative.tokensPerStep);
  if (speculative.seconds < (1 - TOLERANCE) * (plain.seconds - mostSaved)) {
    const why = "Speculation cannot have saved that much, so something slowed the plain run.";
    return ["Too noisy to tell", why];
  }
  return [`${times(plain.seconds / speculative.seconds)} as fast`];
}
