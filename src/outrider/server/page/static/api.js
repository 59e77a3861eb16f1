// The server's two routes for this page. URLs are relative, so that a path prefix works.

import { $ } from "./dom.js";
import { storedKey } from "./key.js";

class ServerError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** Returns a `cache_salt`. Requests share cached text only if they have the same one. */
export function newSalt() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** The model that requests name. */
const chosenModel = () => $("#picker").value;

export async function fetchState() {
  const query = chosenModel() && `?${new URLSearchParams({ model: chosenModel() })}`;
  return (await request(`page/state${query}`, { signal: AbortSignal.timeout(10_000) })).json();
}

/** Yields each step's event. The last has a `finish`, and the reply's figures. */
export async function* streamReply(body, signal) {
  const fields = { model: chosenModel() || undefined, ...body, stream: true };
  const options = { method: "POST", body: JSON.stringify(fields), signal };
  const response = await request("page/reply", options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  let finished = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error.message, event.error.code);
      finished = Boolean(event.finish);
      yield event;
    }
  }
  if (!finished) throw new ServerError("the connection was lost");
}

async function request(path, options) {
  const key = storedKey();
  // Not `Authorization`, which a proxy in front may want for its own login.
  const headers = key ? { "x-api-key": key } : {};
  // Tells a keyless server that this is its own page, whatever a proxy has done to `Host`.
  headers["x-outrider-page"] = "1";
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("the server does not answer");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const fallback = `the server or a proxy before it answered with status ${response.status}`;
  throw new ServerError(body?.error?.message ?? fallback, response.status);
}
