// Starts the page, switches its views, and keeps it in step with the server.

import { fetchState } from "./api.js";
import * as chat from "./chat.js";
import { $ } from "./dom.js";
import { onNewKey, storedKey } from "./key.js";
import { learnDrafters } from "./origins.js";
import * as planner from "./planner.js";
import * as race from "./race.js";
import { watchTokens } from "./tooltip.js";

const POLL_MILLISECONDS = 1000;
const wide = matchMedia("(width >= 64rem)");
const composers = [chat.composer, race.composer];
let adaptedTo = "";
let connection = "trying";

function showView() {
  const views = wide.matches ? ["chat", "race"] : ["chat", "race", "planner"];
  const view = views.find((name) => location.hash === `#${name}`) ?? "chat";
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  }
}

async function refresh() {
  const key = storedKey();
  try {
    const state = await fetchState();
    adapt(state);
    planner.show(state.engines);
    report("ready", "");
  } catch (error) {
    if (error.status !== 401) {
      report("trying", `Waiting for the server: ${error.message}`);
    } else if (key === storedKey()) {
      report("locked", "This server needs an API key.");
    }
  }
}

/** The server may come back with another model. */
function adapt(state) {
  const facts = JSON.stringify([state.model, state.chats, state.drafters]);
  if (facts === adaptedTo) return;
  adaptedTo = facts;
  $("#model").textContent = state.model;
  document.title = `Outrider: ${state.model}`;
  learnDrafters(state.drafters);
  for (const composer of composers) composer.adapt(state);
}

function report(newConnection, trouble) {
  connection = newConnection;
  if ($("#trouble").textContent !== trouble) $("#trouble").textContent = trouble;
  for (const composer of composers) composer.ready = connection === "ready";
}

/** Asks only for what somebody is looking at. */
async function poll() {
  const watched = connection === "ready" && planner.isVisible() && !race.recording;
  if (!document.hidden && (watched || connection === "trying")) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

function showColouring() {
  document.body.classList.toggle("unmarked", !$("#colouring").checked);
}

$("#colouring").addEventListener("change", showColouring);
addEventListener("hashchange", showView);
wide.addEventListener("change", showView);
onNewKey(refresh);
watchTokens();
showColouring();
showView();
poll();
