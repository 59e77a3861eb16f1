// The race. The runs take turns, or they would share the cores; only the replay is side by side.

import { fetchState, newSalt, streamReply } from "./api.js";
import { Composer } from "./composer.js";
import { $, html } from "./dom.js";
import { plural, seconds, times } from "./format.js";
import { Lane } from "./lane.js";
import { merged } from "./snapshots.js";

const view = $("#race-view");
const verdict = $(".verdict", view);
const lanes = [new Lane("Plain"), new Lane("Speculative")];
let latest = null;

export const composer = new Composer(view, race);
/** While this is true, the page should leave the server's processor alone. */
export let recording = false;

$(".lanes", view).append(...lanes.map((lane) => lane.element));
composer.fields.replay.addEventListener("click", () =>
  composer.run((signal) => replay(latest, signal)),
);

async function race(text, signal) {
  composer.fields.replay.hidden = true;
  for (const lane of lanes) lane.load();
  recording = true;
  try {
    latest = await recordBoth(composer.body([{ role: "user", content: text }]), signal);
  } catch (error) {
    const failure = html("span", { class: "error" }, `Failed: ${error.message}`);
    verdict.replaceChildren(signal.aborted ? "Stopped." : failure);
    return;
  } finally {
    recording = false;
  }
  const still = matchMedia("(prefers-reduced-motion: reduce)").matches;
  await replay(latest, still ? AbortSignal.abort() : signal);
  composer.fields.replay.hidden = false;
}

async function recordBoth(body, signal) {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  verdict.replaceChildren("Run 1 of 2: timing plain decoding…");
  // Wakes the threads and pages in the weights, which the first run would otherwise pay for alone.
  await record({ prompt: "Ready", max_tokens: 2, speculation: "off" }, signal);
  const before = await snapshots();
  const plain = await record({ ...body, seed, speculation: "off" }, signal);
  verdict.replaceChildren("Run 2 of 2: timing speculation…");
  const speculative = await record({ ...body, seed }, signal);
  const served = tokensIn(await snapshots()) - tokensIn(before);
  const caveats = [];
  if (served > plain.tokens.length + speculative.tokens.length)
    caveats.push("The server was also answering others, which skews the times.");
  if (before.length > 1)
    caveats.push("The runs may have gone to different replicas, whose speeds can differ.");
  return { runs: [plain, speculative], caveats };
}

/** With a salt of its own, a run finds no cached prompt and no earlier reply to copy. */
async function record(body, signal) {
  const events = [];
  for await (const event of streamReply({ ...body, cache_salt: newSalt() }, signal))
    events.push(event);
  return {
    events,
    seconds: events.at(-1).seconds,
    tokens: events.flatMap((event) => event.tokens),
    text: events.flatMap((event) => event.spans.map((span) => span.text)).join(""),
  };
}

const snapshots = async () => Object.values((await fetchState()).engines);
const tokensIn = (engines) => merged(engines)?.totals.generated_tokens;

/** Stopping it skips to the end. */
async function replay({ runs, caveats }, signal) {
  lanes.forEach((lane, index) => lane.load(runs[index]));
  reveal("Replaying both at their true speeds…");
  const end = Math.max(...runs.map((run) => run.seconds));
  const started = performance.now();
  for (
    let moment = 0;
    moment < end && !signal.aborted;
    moment = (performance.now() - started) / 1000
  ) {
    for (const lane of lanes) lane.playUntil(moment);
    await new Promise(requestAnimationFrame);
  }
  for (const lane of lanes) lane.playUntil(end);
  reveal(...judged(...runs), ...caveats.map((text) => html("p", {}, text)));
}

/** Shows a verdict, with as much of the lanes as fits below it. */
function reveal(...words) {
  verdict.replaceChildren(...words);
  for (const part of [$(".lanes", view), verdict]) part.scrollIntoView({ block: "nearest" });
}

function judged(plain, speculative) {
  const identical =
    plain.text === speculative.text && plain.tokens.join() === speculative.tokens.join();
  return [
    html("span", { class: "ratio" }, `${times(plain.seconds / speculative.seconds)} as fast `),
    identical
      ? html("span", { class: "same" }, `✓ Identical, all ${plural(plain.tokens.length, "token")} `)
      : html("span", { class: "error" }, "✗ The replies differ "),
    html(
      "span",
      {},
      `${seconds(speculative.seconds)} against ${seconds(plain.seconds)}, prompt included`,
    ),
  ];
}
