// What this server lacks, and how to add it.

import { html } from "./dom.js";

const code = (text) => html("code", {}, text);
const notice = (title, ...rest) => html("p", {}, html("strong", {}, title), " ", ...rest);

export function noticesFor({ chats, loaded, drafters, engines }) {
  const kinds = Object.values(drafters);
  const notices = [];
  if (!chats) {
    const rest = [
      "It continues your text instead. To chat, restart it with ",
      code("--chat-template FILE"),
      ".",
    ];
    notices.push(notice("This model has no chat template.", ...rest));
  }
  if (!loaded) {
    notices.push(notice("This model is not loaded.", "Your first message will load it."));
  } else if (!kinds.length) {
    const rest = ["Restart the server with ", code("--speculation auto"), " to see drafts."];
    notices.push(notice("Speculation is off.", ...rest));
  } else if (!kinds.includes("model") && !kinds.includes("head")) {
    const note = Object.values(engines)[0]?.draft_note;
    notices.push(
      notice(
        "There is no draft model.",
        "To draft new text as well as repeats, restart the server with ",
        code("--draft MODEL"),
        ", naming a smaller model or a draft head. ",
        code("outrider train"),
        " makes one.",
        note ? ` The server adds: “${note}”.` : "",
      ),
    );
  }
  return notices;
}
