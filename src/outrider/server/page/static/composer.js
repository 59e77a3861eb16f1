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
  #work;
  /** Whether the model has a chat template. */
  chats = true;

  /** `work(text, signal, wasTyped)` is given the text in the box, or an example's. */
  constructor(view, work) {
    this.#view = view;
    this.#work = work;
    this.#form = $("form", view);
    this.fields = this.#form.elements;
    this.#label = this.fields.go.textContent;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#ready && this.text.trim()) this.run((signal) => work(this.text, signal, true));
    });
    this.fields.go.addEventListener("click", (event) => {
      // The second half of a double click would undo the first, since the button has changed.
      const isRepeat = event.detail > 1;
      if (isRepeat || this.#running) event.preventDefault();
      if (!isRepeat) this.stop();
    });
    this.fields.text.addEventListener("input", () => this.#fit());
    this.fields.text.addEventListener("keydown", (event) => this.#sendOnEnter(event));
    this.#form.addEventListener("keydown", (event) => event.key === "Escape" && this.stop());
  }

  get text() {
    return this.fields.text.value;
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
    this.chats = state.chats;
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
      ...(this.chats ? { messages } : { prompt: messages.at(-1).content }),
      temperature: this.fields.temperature.valueAsNumber,
      max_tokens: this.fields.limit.valueAsNumber,
    };
  }

  /** Runs `work(signal)`, unless other work is running or a setting is invalid. */
  async run(work) {
    const { temperature, limit } = this.fields;
    if (this.#running || !temperature.reportValidity() || !limit.reportValidity()) return;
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
    // Enter in a setting presses the form's submit button, and must not stop the work.
    this.fields.go.type = this.#running ? "button" : "submit";
    this.fields.go.disabled = !this.#running && !this.#ready;
    for (const button of this.#view.querySelectorAll(".examples button, .retry")) {
      button.disabled = Boolean(this.#running) || !this.#ready;
    }
  }

  #button({ title, hint, text }) {
    const button = html("button", { type: "button" }, title, html("small", {}, hint));
    button.addEventListener("click", () => {
      this.fields.go.focus();
      this.run((signal) => this.#work(text, signal, false));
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
    // Were the form to shrink while the box is measured, the text above it would scroll.
    this.#form.style.minHeight = `${this.#form.offsetHeight}px`;
    text.style.height = "auto";
    if (text.value && text.scrollHeight) text.style.height = `${text.scrollHeight}px`;
    this.#form.style.minHeight = "";
  }
}
