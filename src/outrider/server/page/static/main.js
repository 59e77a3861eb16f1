// Starts the page, switches its views, and keeps it in step with the server.

import { fetchState } from "./api.js";
import * as chat from "./chat.js";
import { $, html } from "./dom.js";
import { askForKey, onNewKey, storedKey } from "./key.js";
import { learnDrafters } from "./origins.js";
import * as planner from "./planner.js";
import * as race from "./race.js";
import { watchTokens } from "./tooltip.js";

const POLL_MILLISECONDS = 1000;
const POLLS_SKIPPED_IN_A_RACE = 4;
const wide = matchMedia("(width >= 64rem)");
const composers = [chat.composer, race.composer];
const picker = $("#picker");
let adaptedTo = "";
let connection = "trying";
let refreshes = 0;

function showView() {
  const views = wide.matches ? ["chat", "race"] : ["chat", "race", "planner"];
  const view = views.find((name) => location.hash === `#${name}`) ?? "chat";
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  }
}

async function refresh() {
  const [key, number] = [storedKey(), ++refreshes];
  const state = await fetchState().catch((error) => ({ error }));
  // A response that a later request has overtaken would take the counts back in time.
  if (number !== refreshes) return;
  if (!state.error) {
    adapt(state);
    if (!race.recording) planner.show(state);
    report("ready", "");
  } else if (state.error.status === 401) {
    // A reader who has closed the dialog is not asked again, until they try another key.
    if (connection !== "locked") askForKey({ refused: Boolean(key) });
    report("locked", "This server needs an API key.");
  } else {
    const what = state.error.status === 503 ? "The server is not ready" : "Not connected";
    report("trying", `${what}: ${state.error.message}. Trying again…`);
  }
}

/** Fits the page to the chosen model, which a restart may have changed. */
function adapt(state) {
  const { model, models, loaded, chats, temperature, drafters } = state;
  const facts = JSON.stringify([model, models, loaded, chats, temperature, drafters]);
  if (facts === adaptedTo) return;
  adaptedTo = facts;
  picker.replaceChildren(...models.map((name) => html("option", { value: name }, name)));
  picker.value = model;
  picker.hidden = models.length < 2;
  $("#model").textContent = picker.hidden ? model : "";
  document.title = `Outrider: ${state.model}`;
  learnDrafters(state.drafters);
  for (const composer of composers) composer.adapt(state);
}

function report(newConnection, trouble) {
  connection = newConnection;
  if ($("#trouble").textContent !== trouble) $("#trouble").textContent = trouble;
  for (const composer of composers) composer.ready = connection === "ready";
  if (connection !== "ready") planner.markStale("Out of date: the page is not connected.");
}

/** Polls in every view, and even in a race, so that the page can say when the server is down. */
async function poll(skipped = 0) {
  const skips = document.hidden || (race.recording && skipped < POLLS_SKIPPED_IN_A_RACE);
  if (!skips) await refresh();
  setTimeout(poll, POLL_MILLISECONDS, skips ? skipped + 1 : 0);
}

function showColouring() {
  document.body.classList.toggle("unmarked", !$("#colouring").checked);
}

$("#colouring").addEventListener("change", showColouring);
picker.addEventListener("change", () => {
  // A race's two runs must be one model's, and no message may go in the last model's form.
  race.composer.stop();
  for (const composer of composers) composer.ready = false;
  refresh();
});
addEventListener("hashchange", showView);
wide.addEventListener("change", showView);
onNewKey(() => {
  connection = "trying";
  refresh();
});
watchTokens();
showColouring();
showView();
poll();
