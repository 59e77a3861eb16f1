// The planner's view: of which engines, and since when.

import { $, html } from "./dom.js";
import { plural } from "./format.js";
import * as panels from "./panels.js";
import { merged, since } from "./snapshots.js";

const replica = $("#replica");
const recount = $("#recount");
let engines = {};
let baseline = null;
let drawn = "";

export const isVisible = () => $("#planner-view").offsetParent !== null;

replica.addEventListener("change", draw);
recount.addEventListener("click", () => {
  baseline = baseline ? null : engines;
  recount.textContent = baseline ? "Count from the start" : "Count from now";
  draw();
});

export function show(latest) {
  if (Object.keys(latest).join() !== Object.keys(engines).join()) listReplicas(Object.keys(latest));
  engines = latest;
  draw();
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
  const snapshot = merged(numbers.map((number) => since(engines[number], baseline?.[number])));
  // Redrawing an idle server would only take away the reader's selection.
  if (!snapshot || JSON.stringify(snapshot) === drawn) return;
  drawn = JSON.stringify(snapshot);
  for (const [id, panel] of Object.entries(panels)) $(`#${id}`).replaceChildren(...panel(snapshot));
  $("#summary").replaceChildren(...engines[numbers[0]].summary.flatMap(summaryLine));
}

function summaryLine(line) {
  const [term, ...words] = line.split(/ +/);
  return [html("dt", {}, term), html("dd", {}, words.join(" "))];
}
