// One side of the race: it plays a recorded run up to a given moment.

import { html } from "./dom.js";
import { Follower } from "./follower.js";
import { plural, seconds } from "./format.js";
import { Speedometer, finalSpeed } from "./speed.js";
import { Transcript } from "./transcript.js";

export class Lane {
  #clock = html("span", { class: "clock" });
  #footer = html("p", { class: "speed" });
  #progress;
  #content = html("div");
  #follower;
  #run;
  #played;
  #transcript;
  #speedometer;

  constructor(title) {
    this.#progress = html("progress", { "aria-label": title, value: 0 });
    const scroller = html(
      "div",
      { class: "scroller", tabindex: 0, role: "group", "aria-label": `${title} reply` },
      this.#content,
    );
    this.#follower = new Follower(scroller, this.#content);
    const header = html("header", {}, html("h3", {}, title), this.#clock);
    this.element = html(
      "section",
      { class: "lane" },
      header,
      this.#progress,
      scroller,
      this.#footer,
    );
  }

  /** Goes back to the start of a run, or with none to an empty lane. */
  load(run = null) {
    this.#run = run;
    this.#played = 0;
    this.#transcript = new Transcript();
    this.#speedometer = new Speedometer();
    this.#content.replaceChildren(this.#transcript.element);
    this.#follower.follow();
    this.#footer.replaceChildren();
    this.#clock.textContent = "";
    this.#progress.value = 0;
  }

  /** Shows how far a run has got while it is timed. Drawing its text would slow the server. */
  showTiming(elapsed, tokens, mostTokens) {
    this.#clock.textContent = seconds(elapsed);
    this.#footer.textContent = tokens ? `${plural(tokens, "token")} timed` : "Reading the prompt…";
    this.#progress.value = tokens / mostTokens;
  }

  playUntil(moment) {
    const { events, tokens } = this.#run;
    this.#clock.textContent = seconds(Math.min(moment, this.#run.seconds));
    while (this.#played < events.length && events[this.#played].seconds <= moment) {
      const event = events[this.#played++];
      this.#speedometer.note(event);
      this.#transcript.add(event.spans);
      if (event.finish) this.#transcript.finish();
      this.#footer.replaceChildren(
        ...(event.finish ? finalSpeed(event) : this.#speedometer.figures()),
      );
      this.#progress.value = this.#speedometer.tokens / tokens.length;
    }
  }
}
