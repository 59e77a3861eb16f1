// The planner's view, and the choice of the replicas and the period that it covers.

import { $, html } from "./dom.js";
import { plural } from "./format.js";
import * as panels from "./panels.js";
import { merged, since } from "./snapshots.js";

const replica = $("#replica");
const recount = $("#recount");
const period = $("#period");
let engines = {};
let reasons = {};
/** Each engine's latest snapshot, by when it began to count. A restart thus makes a new entry. */
const lastSeen = new Map();
/** After "Count from now", the `time` of the click and the `snapshots` that had been seen. */
let baseline = null;
let drawn = "";

replica.addEventListener("change", draw);
recount.addEventListener("click", () => {
  baseline = baseline ? null : { time: new Date(), snapshots: new Map(lastSeen) };
  showPeriod();
  draw();
});

export function show(state) {
  const numbers = Object.keys(state.engines);
  if (numbers.join() !== Object.keys(engines).join()) listReplicas(numbers);
  ({ engines, reasons } = state);
  for (const engine of Object.values(engines)) lastSeen.set(engine.counting_since, engine);
  if (!Object.values(engines).some(baselineOf)) baseline = null;
  showPeriod();
  draw();
  if (!state.loaded) markStale("This model is not loaded, so there are no figures for it.");
}

/** Says why the figures are not being refreshed, until they are again. */
export function markStale(why) {
  setStatus(why, true);
}

const baselineOf = (engine) => baseline?.snapshots.get(engine.counting_since);

function showPeriod() {
  recount.textContent = baseline ? "Count from the start" : "Count from now";
  const start = baseline?.time.toLocaleTimeString() ?? "the model was loaded";
  setStatus(`All requests since ${start}`, false);
}

function setStatus(text, isStale) {
  if (period.textContent !== text) period.textContent = text;
  $("#planner-view").classList.toggle("stale", isStale);
  recount.disabled = isStale;
}

function listReplicas(numbers) {
  const chosen = numbers.includes(replica.value) ? replica.value : "";
  replica.replaceChildren(
    html("option", { value: "" }, `All: ${plural(numbers.length, "replica")}`),
    ...numbers.map((number) => html("option", { value: number }, `Replica ${number}`)),
  );
  replica.value = chosen;
  replica.hidden &&= numbers.length < 2;
}

function draw() {
  const numbers = replica.value ? [replica.value] : Object.keys(engines);
  const chosen = numbers.map((number) => engines[number]);
  const snapshot = merged(chosen.map((engine) => since(engine, baselineOf(engine))));
  if (!snapshot) {
    for (const id of [...Object.keys(panels), "summary"]) $(`#${id}`).replaceChildren();
    drawn = "";
    return;
  }
  // Redrawing an idle server would only take away the reader's selection.
  const contents = JSON.stringify([snapshot, chosen[0].summary]);
  if (contents === drawn) return;
  drawn = contents;
  for (const [id, panel] of Object.entries(panels)) {
    $(`#${id}`).replaceChildren(...panel(snapshot, reasons));
  }
  $("#summary").replaceChildren(...chosen[0].summary.flatMap(summaryLine));
}

function summaryLine(line) {
  const [term, ...words] = line.split(/ +/);
  return [html("dt", {}, term), html("dd", {}, words.join(" "))];
}
