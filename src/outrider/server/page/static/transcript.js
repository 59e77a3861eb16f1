// One reply's text, token by token.

import { html } from "./dom.js";
import { kindOf } from "./origins.js";
import { describe } from "./tooltip.js";

const FENCE = "```";
const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };

export class Transcript {
  /** The answer so far, without any reasoning. */
  text = "";
  #reasoning = html("div", { class: "text reasoning", dir: "auto" });
  #answer = html("div", { class: "text answer", dir: "auto" });
  #rejections = [];
  #lastPosition = -1;
  element = html("div", {}, this.#reasoning, this.#answer);

  constructor() {
    this.element.addEventListener("keydown", (event) => this.#moveFocus(event));
  }

  add(spans) {
    for (const span of spans) {
      // A token's text may come in two spans, and its rejected drafts are marked on the first.
      const rejection = span.rejected.length > 0 && span.position !== this.#lastPosition;
      this.#lastPosition = span.position;
      if (!span.text && !rejection) continue;
      const token = html(
        "span",
        { class: "token", "data-origin": kindOf(span.drafter) },
        span.text,
      );
      describe(token, span);
      if (rejection) this.#markRejection(token);
      if (span.kind === "reasoning") {
        this.#reasoning.append(token);
      } else {
        const wasCode = endsInCode(this.text);
        this.text += span.text;
        token.classList.toggle("code", wasCode || endsInCode(this.text));
        this.#answer.append(token);
      }
    }
  }

  /** A reply is one stop for Tab, and the arrow keys go through its rejections. */
  #markRejection(token) {
    token.classList.add("rejection");
    token.classList.toggle("narrow", /^(\n|$)/.test(token.textContent));
    token.tabIndex = this.#rejections.length ? -1 : 0;
    this.#rejections.push(token);
  }

  #moveFocus(event) {
    const here = this.#rejections.indexOf(event.target);
    const next = here >= 0 && this.#rejections[here + ARROWS[event.key]];
    if (!next) return;
    event.preventDefault();
    for (const token of this.#rejections) token.tabIndex = token === next ? 0 : -1;
    next.focus();
  }
}

/** Text as it was typed, with fenced code in a fixed-width face. */
export function withCode(text) {
  const parts = text.split(/(```[^]*?```)/);
  return parts.map((part, index) => (index % 2 ? html("span", { class: "code" }, part) : part));
}

const endsInCode = (text) => text.split(FENCE).length % 2 === 0;
