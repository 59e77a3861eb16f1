// The race. The runs take turns, or they would share the cores; only the replay is side by side.

import { fetchState, newSalt, streamReply } from "./api.js";
import { Composer } from "./composer.js";
import { $, html } from "./dom.js";
import { isExample } from "./examples.js";
import { Lane } from "./lane.js";
import { markStale } from "./planner.js";
import { judged } from "./verdict.js";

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

/** Shows the prompt beside its results, unless the text box still has it. */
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
    const failure = html("span", { class: "error" }, `Failed: ${error.message}.`);
    verdict.replaceChildren(signal.aborted ? "Stopped." : failure);
    return;
  } finally {
    recording = false;
  }
  const still = matchMedia("(prefers-reduced-motion: reduce)").matches;
  await replay(latest, still ? AbortSignal.abort() : signal);
  composer.fields.replay.hidden = false;
}

async function recordBoth(request, signal) {
  reveal("Run 1 of 2: timing plain decoding…");
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const replica = await quietestReplica();
  const body = { ...request, seed, replica };
  // Wakes the threads and pages in the weights, which the first run would otherwise pay for alone.
  await record({ prompt: "Ready", max_tokens: 2, speculation: "off", replica }, signal);
  const before = await tokensWritten(replica);
  const plain = await timeInLane(lanes[0], { ...body, speculation: "off" }, signal);
  verdict.replaceChildren("Run 2 of 2: timing speculation…");
  const speculative = await timeInLane(lanes[1], body, signal, plain.tokens.length);
  const written = (await tokensWritten(replica)) - before;
  const wasAlone = written === plain.tokens.length + speculative.tokens.length;
  return { runs: [plain, speculative], wasAlone };
}

/** Returns the number of the least busy replica. A server without Ray counts as replica 0. */
async function quietestReplica() {
  const engines = Object.entries((await fetchState()).engines);
  return Number(engines.sort(([, a], [, b]) => a.load.running - b.load.running)[0]?.[0]);
}

const tokensWritten = async (replica) =>
  (await fetchState()).engines[replica]?.totals.generated_tokens;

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
  const { seconds, timings, speculation } = events.at(-1);
  return {
    events,
    seconds,
    decodeSeconds: timings.predicted_ms / 1000,
    tokensPerStep: speculation.tokens_per_step,
    draftsAccepted: timings.draft_n_accepted,
    tokens: events.flatMap((event) => event.tokens),
    text: events.flatMap((event) => event.spans.map((span) => span.text)).join(""),
  };
}

/** Replays both runs side by side. Stopping it skips to the end. */
async function replay({ runs, wasAlone }, signal) {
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
  reveal(...judged(...runs, wasAlone));
}

/** Shows a verdict, with as much of the lanes as fits below it. */
function reveal(...words) {
  verdict.replaceChildren(...words);
  for (const part of [$(".lanes", view), verdict]) part.scrollIntoView({ block: "nearest" });
}
