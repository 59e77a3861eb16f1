// One side of the race: it plays a recorded run up to a given moment.

import { following, html } from "./dom.js";
import { seconds } from "./format.js";
import { Speedometer, finalSpeed } from "./speed.js";
import { Transcript } from "./transcript.js";

export class Lane {
  #clock = html("span", { class: "clock" });
  #footer = html("p", { class: "speed" });
  #progress;
  #scroller;
  #run;
  #played;
  #transcript;
  #speedometer;

  constructor(title) {
    this.#progress = html("progress", { "aria-label": title, value: 0 });
    this.#scroller = html("div", {
      class: "scroller",
      tabindex: 0,
      role: "group",
      "aria-label": `${title} reply`,
    });
    const header = html("header", {}, html("h3", {}, title), this.#clock);
    this.element = html(
      "section",
      { class: "lane" },
      header,
      this.#progress,
      this.#scroller,
      this.#footer,
    );
  }

  /** Goes back to the start of a run, or with none to an empty lane. */
  load(run = null) {
    this.#run = run;
    this.#played = 0;
    this.#transcript = new Transcript();
    this.#speedometer = new Speedometer();
    this.#scroller.replaceChildren(this.#transcript.element);
    this.#footer.replaceChildren();
    this.#clock.textContent = "";
    this.#progress.value = 0;
  }

  playUntil(moment) {
    const { events, tokens } = this.#run;
    this.#clock.textContent = seconds(Math.min(moment, this.#run.seconds));
    while (this.#played < events.length && events[this.#played].seconds <= moment) {
      const event = events[this.#played++];
      this.#speedometer.note(event);
      following(this.#scroller, () => this.#transcript.add(event.spans));
      this.#footer.replaceChildren(
        ...(event.finish ? finalSpeed(event) : this.#speedometer.figures()),
      );
      this.#progress.value = this.#speedometer.tokens / tokens.length;
    }
  }
}
