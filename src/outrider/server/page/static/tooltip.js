// Says where a token came from, and what was rejected in its place: on hover, focus or tap.

import { $, html } from "./dom.js";
import { kindOf, nameOf } from "./origins.js";

const MARGIN = 8;
const tooltip = $("#tooltip");
const spans = new WeakMap();
let pointed = null;

export function describe(element, span) {
  spans.set(element, span);
}

export function watchTokens() {
  for (const type of ["click", "focusin"]) {
    document.addEventListener(type, (event) => point(event.target));
  }
  // A resting mouse gets a pointerover at each change of layout, which would undo a tap or a focus.
  document.addEventListener("pointermove", ({ target }) => target !== pointed && point(target));
  document.addEventListener("keydown", (event) => event.key === "Escape" && point(null));
  for (const type of ["scroll", "resize"]) {
    addEventListener(type, () => pointed && place(), { capture: true, passive: true });
  }
  addEventListener("hashchange", () => point(null));
}

function point(element) {
  pointed?.classList.remove("pointed");
  pointed?.removeAttribute("aria-describedby");
  const marked = !document.body.classList.contains("unmarked");
  pointed = marked && spans.has(element) ? element : null;
  tooltip.hidden = !pointed;
  if (!pointed) return;
  pointed.classList.add("pointed");
  pointed.setAttribute("aria-describedby", tooltip.id);
  tooltip.replaceChildren(...lines(spans.get(pointed)));
  place();
}

function lines({ text, drafter, rejected }) {
  const drafters = [...new Set(rejected.map((run) => nameOf(run.drafter)))].join(" + ");
  const drafts = [html("span", {}, `${drafters} drafted`), html("p", {}, ...rejected.map(struck))];
  return [
    ...(rejected.length ? drafts : []),
    html("span", {}, `${nameOf(drafter)} ${drafter === null ? "wrote" : "correctly drafted"}`),
    text ? html("code", {}, visible(text)) : html("i", {}, "a token with no text of its own"),
  ];
}

function struck({ drafter, text }) {
  const shown = text === null ? html("i", {}, "withheld") : visible(text);
  return html("del", { class: "sample", "data-origin": kindOf(drafter) }, shown);
}

const visible = (text) =>
  text
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥")
    .replace(/^ +| +$/g, dots);
const dots = (spaces) => "·".repeat(spaces.length);

/** Puts the tooltip above the token, clear of a finger, if there is room, and never off screen. */
function place() {
  const token = pointed.getClientRects()[0];
  const frame = pointed.closest(".scroller")?.getBoundingClientRect();
  tooltip.hidden = !token || token.bottom < frame.top || token.top > frame.bottom;
  if (tooltip.hidden) return;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const above = token.top - height - MARGIN;
  tooltip.style.top = `${above > MARGIN ? above : token.bottom + MARGIN}px`;
  const centred = token.left + (token.width - width) / 2;
  tooltip.style.left = `${Math.max(Math.min(centred, innerWidth - width - MARGIN), MARGIN)}px`;
}
