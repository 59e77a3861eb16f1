// The chat. Its history lives only in this tab.

import { newSalt, streamReply } from "./api.js";
import { Composer } from "./composer.js";
import { $, announce, following, html } from "./dom.js";
import { Speedometer, estimatedGain, finalSpeed } from "./speed.js";
import { Transcript, withCode } from "./transcript.js";

const view = $("#chat-view");
const scroller = $(".scroller", view);
let conversation = { messages: [], salt: newSalt() };

export const composer = new Composer(view, send);

composer.fields.clear.addEventListener("click", () => {
  composer.stop();
  conversation = { messages: [], salt: newSalt() };
  $(".turns", view).replaceChildren();
  showWelcome(true);
  composer.fields.text.focus();
});

function showWelcome(shown) {
  $(".welcome", view).hidden = !shown;
  composer.fields.clear.hidden = shown;
}

async function send(text, signal) {
  const { messages, salt } = conversation;
  const question = { role: "user", content: text };
  const { transcript, footer } = beginTurn(text);
  const speedometer = new Speedometer();
  composer.text = "";
  try {
    const body = { ...composer.body([...messages, question]), cache_salt: salt };
    for await (const event of streamReply(body, signal)) {
      speedometer.note(event);
      following(scroller, () => {
        transcript.add(event.spans);
        const figures = event.finish
          ? [...finalSpeed(event), ...estimatedGain(event)]
          : speedometer.figures();
        footer.replaceChildren(...figures);
      });
    }
    announce(`${transcript.text} ${footer.textContent}`);
  } catch (error) {
    if (!signal.aborted) {
      const message = html("span", { class: "error", role: "alert" }, `Failed: ${error.message}`);
      following(scroller, () => {
        footer.replaceChildren(message);
        if (!composer.fields.text.value) composer.text = text;
      });
      return;
    }
    footer.replaceChildren(...speedometer.figures(), html("span", {}, "stopped"));
    announce("Stopped");
  }
  if (transcript.text) messages.push(question, { role: "assistant", content: transcript.text });
}

function beginTurn(text) {
  const transcript = new Transcript();
  const footer = html("p", { class: "speed" }, "Reading the prompt…");
  showWelcome(false);
  $(".turns", view).append(
    html("article", { class: "question", dir: "auto", "aria-label": "You" }, ...withCode(text)),
    html("article", { class: "reply", "aria-label": "Reply" }, transcript.element, footer),
  );
  scroller.scrollTop = scroller.scrollHeight;
  return { transcript, footer };
}
