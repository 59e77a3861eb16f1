// The race. The runs take turns, or they would share the cores; only the replay is side by side.

import { fetchState, newSalt, streamReply } from "./api.js";
import { Composer } from "./composer.js";
import { $, html } from "./dom.js";
import { isExample } from "./examples.js";
import { plural, seconds, times } from "./format.js";
import { Lane } from "./lane.js";
import { markStale } from "./planner.js";
import { merged } from "./snapshots.js";

const PROGRESS_MILLISECONDS = 250;
const view = $("#race-view");
const verdict = $(".verdict", view);
const raced = $(".raced", view);
const lanes = [new Lane("Plain"), new Lane("Speculative")];
let latest = null;

export const composer = new Composer(view, race);
/** While this is true, the page should leave the server's processor alone. */
export let recording = false;

$(".lanes", view).append(...lanes.map((lane) => lane.element));
composer.fields.replay.addEventListener("click", () =>
  composer.run((signal) => replay(latest, signal)),
);
composer.fields.text.addEventListener("input", showRacedPrompt);

/** The results need their prompt beside them, unless the box has it. */
function showRacedPrompt() {
  const prompt = $("q", raced).textContent;
  raced.hidden = !prompt || prompt === composer.text;
}

async function race(text, signal, wasTyped) {
  // An example goes into the box to be edited, but never in place of the reader's own text.
  if (!wasTyped && (!composer.text.trim() || isExample(composer.text))) composer.text = text;
  $("q", raced).textContent = text;
  showRacedPrompt();
  composer.fields.replay.hidden = true;
  for (const lane of lanes) lane.load();
  recording = true;
  markStale("Paused while the race is timed, so as not to slow it.");
  try {
    latest = await recordBoth(composer.body([{ role: "user", content: text }]), signal);
  } catch (error) {
    for (const lane of lanes) lane.load();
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
  reveal("Run 1 of 2: timing plain decoding…");
  // Wakes the threads and pages in the weights, which the first run would otherwise pay for alone.
  await record({ prompt: "Ready", max_tokens: 2, speculation: "off" }, signal);
  const before = await snapshots();
  const plain = await timeInLane(lanes[0], { ...body, seed, speculation: "off" }, signal);
  verdict.replaceChildren("Run 2 of 2: timing speculation…");
  const speculative = await timeInLane(lanes[1], { ...body, seed }, signal, plain.tokens.length);
  const served = tokensIn(await snapshots()) - tokensIn(before);
  const caveats = [];
  if (served > plain.tokens.length + speculative.tokens.length)
    caveats.push("The server was also answering others, which skews the times.");
  if (before.length > 1)
    caveats.push("The runs may have gone to different replicas, whose speeds can differ.");
  return { runs: [plain, speculative], caveats };
}

async function timeInLane(lane, body, signal, mostTokens = body.max_tokens) {
  const started = performance.now();
  let tokens = 0;
  const show = () => lane.showTiming((performance.now() - started) / 1000, tokens, mostTokens);
  const timer = setInterval(show, PROGRESS_MILLISECONDS);
  try {
    const run = await record(body, signal, (event) => (tokens += event.tokens.length));
    lane.showTiming(run.seconds, tokens, tokens);
    return run;
  } finally {
    clearInterval(timer);
  }
}

/** With a salt of its own, a run finds no cached prompt and no earlier reply to copy. */
async function record(body, signal, onEvent = () => {}) {
  const events = [];
  for await (const event of streamReply({ ...body, cache_salt: newSalt() }, signal)) {
    events.push(event);
    onEvent(event);
  }
  return {
    events,
    seconds: events.at(-1).seconds,
    draftsKept: events.at(-1).timings.draft_n_accepted,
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
  // Without a kept draft, a shorter time can only be the machine's noise.
  const outcome = speculative.draftsKept
    ? `${times(plain.seconds / speculative.seconds)} as fast `
    : "No drafts kept, so no gain ";
  return [
    html("span", { class: "ratio" }, outcome),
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
