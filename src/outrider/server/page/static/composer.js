// A prompt's form and its examples. While its work runs, its button stops it.

import { $, html } from "./dom.js";
import { CHAT_EXAMPLES, COMPLETION_EXAMPLES } from "./examples.js";
import { noticesFor } from "./notices.js";

export class Composer {
  #view;
  #form;
  #label;
  #running = null;
  #ready = false;
  #chats = true;

  /** `work(text, signal)` does what the form asks for. */
  constructor(view, work) {
    this.#view = view;
    this.#form = $("form", view);
    this.fields = this.#form.elements;
    this.#label = this.fields.go.textContent;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      const text = this.fields.text.value;
      if (this.#ready && text.trim()) this.run((signal) => work(text, signal));
    });
    this.fields.go.addEventListener("click", (event) => {
      if (!this.#running) return;
      event.preventDefault();
      this.stop();
    });
    this.fields.text.addEventListener("input", () => this.#fit());
    this.fields.text.addEventListener("keydown", (event) => this.#sendOnEnter(event));
    this.#form.addEventListener("keydown", (event) => event.key === "Escape" && this.stop());
  }

  set text(value) {
    this.fields.text.value = value;
    this.#fit();
  }

  set ready(value) {
    this.#ready = value;
    this.#updateButtons();
  }

  /** Fits the form to the model that is served. */
  adapt(state) {
    this.#chats = state.chats;
    this.fields.text.placeholder = state.chats ? "Ask anything" : "Text to continue";
    // This leaves alone a value that the reader has typed.
    if (state.temperature !== null) this.fields.temperature.defaultValue = state.temperature;
    const examples = state.chats ? CHAT_EXAMPLES : COMPLETION_EXAMPLES;
    $(".examples", this.#view).replaceChildren(...examples.map((each) => this.#button(each)));
    $(".notices", this.#view).replaceChildren(...noticesFor(state));
  }

  /** The body of a request for the last of these messages. */
  body(messages) {
    return {
      ...(this.#chats ? { messages } : { prompt: messages.at(-1).content }),
      temperature: this.fields.temperature.valueAsNumber,
      max_tokens: this.fields.limit.valueAsNumber,
    };
  }

  async run(work) {
    if (this.#running) return;
    this.#running = new AbortController();
    this.#updateButtons();
    try {
      await work(this.#running.signal);
    } finally {
      this.#running = null;
      this.#updateButtons();
    }
  }

  stop() {
    this.#running?.abort();
  }

  #updateButtons() {
    this.fields.go.textContent = this.#running ? "Stop" : this.#label;
    this.fields.go.disabled = !this.#running && !this.#ready;
  }

  #button({ title, hint, text }) {
    const button = html("button", { type: "button" }, title, html("small", {}, hint));
    button.addEventListener("click", () => {
      if (this.#running) return;
      this.text = text;
      this.fields.go.focus();
      this.#form.requestSubmit();
    });
    return button;
  }

  /** A touch keyboard has no Shift+Enter, so there Enter stays a new line. */
  #sendOnEnter(event) {
    const touch = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch) return;
    event.preventDefault();
    if (!this.#running) this.#form.requestSubmit();
  }

  /** In a hidden view it has no height to measure, and keeps its one row. */
  #fit() {
    const { text } = this.fields;
    text.style.height = "auto";
    if (text.value && text.scrollHeight) text.style.height = `${text.scrollHeight}px`;
  }
}
