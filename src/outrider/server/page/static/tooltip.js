// Says where a token came from, and what was rejected in its place: on hover, focus or tap.

import { $, html } from "./dom.js";
import { nameOf } from "./origins.js";

const MARGIN = 8;
const tooltip = $("#tooltip");
const spans = new WeakMap();
let pointed = null;

export function describe(element, span) {
  spans.set(element, span);
}

export function watchTokens() {
  for (const type of ["pointerover", "click", "focusin"]) {
    document.addEventListener(type, (event) => point(event.target));
  }
  document.addEventListener("keydown", (event) => event.key === "Escape" && point(null));
  document.addEventListener("scroll", () => pointed && place(), { capture: true, passive: true });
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
  const guesses = rejected.flatMap((run) => [
    html("span", {}, `${nameOf(run.drafter)} guessed`),
    run.text === null ? html("i", {}, "something else") : html("del", {}, visible(run.text)),
  ]);
  return [
    ...guesses,
    html("span", {}, `${nameOf(drafter)} ${drafter === null ? "wrote" : "rightly guessed"}`),
    text ? html("code", {}, visible(text)) : html("i", {}, "a token with no text of its own"),
  ];
}

const visible = (text) =>
  text
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥")
    .replace(/^ +| +$/g, dots);
const dots = (spaces) => "·".repeat(spaces.length);

/** Below the token if there is room, and never off the screen. */
function place() {
  const token = pointed.getClientRects()[0];
  const frame = pointed.closest(".scroller")?.getBoundingClientRect();
  tooltip.hidden = !token || token.bottom < frame.top || token.top > frame.bottom;
  if (tooltip.hidden) return;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsBelow = token.bottom + height + 2 * MARGIN < innerHeight;
  tooltip.style.top = `${fitsBelow ? token.bottom + MARGIN : token.top - height - MARGIN}px`;
  tooltip.style.left = `${Math.max(Math.min(token.left, innerWidth - width - MARGIN), MARGIN)}px`;
}
