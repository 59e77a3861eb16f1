// Asks for the API key, and keeps it for as long as the tab lives.

import { $ } from "./dom.js";

const NAME = "outrider-api-key";
const dialog = $("#key-dialog");
const form = $("form", dialog);
const button = $("#change-key");

let key = withStorage((storage) => storage.getItem(NAME));

export const storedKey = () => key;

export function askForKey({ refused }) {
  $(".error", dialog).textContent = refused ? "The server did not accept that key." : "";
  button.hidden = false;
  if (!dialog.open) dialog.showModal();
}

export function onNewKey(listener) {
  button.hidden = !key;
  button.addEventListener("click", () => askForKey({ refused: false }));
  form.elements.cancel.addEventListener("click", () => dialog.close());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    key = form.elements.key.value.trim();
    withStorage((storage) => storage.setItem(NAME, key));
    form.reset();
    dialog.close();
    listener();
  });
}

/** A browser that blocks storage throws. The key then lasts until the page is reloaded. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
