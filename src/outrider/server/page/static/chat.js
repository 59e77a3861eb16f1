// The chat. Its history lives only in this tab, and is exactly the turns that are on screen.

import { newSalt, streamReply } from "./api.js";
import { Composer } from "./composer.js";
import { $, announce, html } from "./dom.js";
import { Follower } from "./follower.js";
import { Speedometer, estimatedGain, finalSpeed } from "./speed.js";
import { Transcript, withCode } from "./transcript.js";

const view = $("#chat-view");
const earlier = $(".earlier", view);
const unsent = $(".unsent", view);
const follower = new Follower($(".scroller", view), $(".scroller > .column", view));
let turns = [];
let salt = newSalt();

export const composer = new Composer(view, send);

class Turn {
  transcript = new Transcript();
  footer = html("p", { class: "speed" }, "Reading the prompt…");

  constructor(text) {
    this.question = { role: "user", content: text };
    this.element = html(
      "div",
      { class: "turn" },
      html("article", { class: "question", dir: "auto", "aria-label": "You" }, ...withCode(text)),
      html(
        "article",
        { class: "reply", "aria-label": "Reply" },
        this.transcript.element,
        this.footer,
      ),
    );
  }
}

composer.fields.clear.addEventListener("click", () => {
  composer.stop();
  for (const element of view.querySelectorAll(".turn")) element.remove();
  [turns, salt] = [[], newSalt()];
  unsent.replaceChildren();
  showWelcomeIfEmpty();
  composer.fields.text.focus();
});

// Nothing is stored, so leaving would lose the conversation. The browser then asks first.
addEventListener("beforeunload", (event) => {
  if ($(".turn", view) || composer.text.trim()) event.preventDefault();
});

function showWelcomeIfEmpty() {
  earlier.hidden = !$(".turn", earlier);
  const isEmpty = !turns.length && earlier.hidden;
  $(".welcome", view).hidden = !isEmpty;
  composer.fields.clear.hidden = isEmpty;
  if (isEmpty) follower.rewind();
}

async function send(text, signal, wasTyped) {
  if (wasTyped) composer.text = "";
  // A model with no chat template is sent one prompt at a time, so those before are folded away.
  if (!composer.chats) for (const { element } of turns.splice(0)) earlier.append(element);
  const history = turns.flatMap((each) => [each.question, each.transcript.message]);
  const turn = begin(text);
  const { transcript, footer } = turn;
  const speedometer = new Speedometer();
  try {
    const body = { ...composer.body([...history, turn.question]), cache_salt: salt };
    for await (const event of streamReply(body, signal)) {
      speedometer.note(event);
      transcript.add(event.spans);
      const figures = event.finish
        ? [...finalSpeed(event), ...estimatedGain(event)]
        : speedometer.figures();
      footer.replaceChildren(...figures);
    }
    announce(`${transcript.message.content} ${footer.textContent}`);
  } catch (error) {
    if (!turns.includes(turn)) return; // "New chat" has removed it.
    const cause = signal.aborted
      ? html("span", { role: "alert" }, "Stopped.")
      : html("span", { class: "error", role: "alert" }, `Failed: ${error.message}.`);
    if (transcript.isEmpty) takeBack(cause);
    else footer.replaceChildren(...speedometer.figures(), cause, retryButton());
  } finally {
    transcript.finish();
  }
}

function begin(text) {
  const turn = new Turn(text);
  turns.push(turn);
  $(".retry", view)?.remove();
  $(".turns", view).append(turn.element);
  unsent.replaceChildren();
  showWelcomeIfEmpty();
  follower.follow();
  return turn;
}

/** Takes the last turn off the screen and out of the history, and returns its question. */
function removeLastTurn() {
  const { element, question } = turns.pop();
  element.remove();
  return question.content;
}

/** A message that got no reply goes back into the box, ahead of anything typed since. */
function takeBack(cause) {
  composer.text = [removeLastTurn(), composer.text].filter(Boolean).join("\n\n");
  unsent.replaceChildren(cause, " Your message got no reply, so it is back in the box.");
  showWelcomeIfEmpty();
}

function retryButton() {
  const button = html("button", { type: "button", class: "retry" }, "Try again");
  button.addEventListener("click", () => composer.run((signal) => send(removeLastTurn(), signal)));
  return button;
}
