// One reply's text, token by token.

import { html } from "./dom.js";
import { FormattedText } from "./formatted.js";
import { kindOf } from "./origins.js";
import { describe } from "./tooltip.js";

const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };

/** The reasoning or the answer. It is shown as marked tokens, or formatted if origins are hidden. */
class Part {
  text = "";
  #tokens = html("div", { class: "text", dir: "auto" });
  #isInCode = false;
  #backticks = 0;
  formatted = new FormattedText();

  constructor(name) {
    this.#tokens.classList.add(name);
    this.element = html("div", { class: `${name}-part` }, this.#tokens, this.formatted.element);
  }

  add(token) {
    const [text, wasInCode] = [token.textContent, this.#isInCode];
    for (const character of text) {
      this.#backticks = character === "`" ? this.#backticks + 1 : 0;
      if (this.#backticks === 3) this.#isInCode = !this.#isInCode;
    }
    token.classList.toggle("code", wasInCode || this.#isInCode);
    this.#tokens.append(token);
    this.formatted.add(text);
    this.text += text;
  }
}

export class Transcript {
  #reasoning = new Part("reasoning");
  #answer = new Part("answer");
  #rejections = [];
  #lastPosition = -1;
  element = html("div", {}, this.#reasoning.element, this.#answer.element);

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
      (span.kind === "reasoning" ? this.#reasoning : this.#answer).add(token);
    }
  }

  /** Draws any text that was still waiting for more. */
  finish() {
    for (const part of [this.#reasoning, this.#answer]) part.formatted.draw();
  }

  get isEmpty() {
    return !this.#answer.text && !this.#reasoning.text;
  }

  /** The reply as later requests send it. */
  get message() {
    const reasoning = this.#reasoning.text && { reasoning_content: this.#reasoning.text };
    return { role: "assistant", content: this.#answer.text, ...reasoning };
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
