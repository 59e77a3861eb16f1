// Parses the Markdown inside a block: code, emphasis and links. It reads the text once.

// Only this many marks may wait for their partners, which bounds both the search and the nesting.
const MAX_OPEN_MARKS = 16;
const ESCAPE = /\\[\\`*_~[\]#|>!.+-]/;
const RUN = /`+|\*+|_+|~+/;
const BRACKET = /!?\[|\]/;
const BARE_URL = /https?:\/\/(?:[^\s<>()[\]*`"]|\([^\s<>()]*\)){1,2000}(?<![.,:;!?'_~])/;
const MARK = new RegExp([ESCAPE, RUN, BRACKET, BARE_URL].map((kind) => kind.source).join("|"), "g");
// A link to anything but a web page or a mail address stays text.
const DESTINATION = /\(((?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})( "[^"]*")?\)/y;
const EMPHASIS = /^(\*{1,3}|_{1,3}|~~)$/;

export const node = (tag, children = [], attributes = {}) => ({ tag, children, attributes });

export const parseInline = (text) => new InlineParser(text).parse();

class InlineParser {
  #text;
  #at = 0;
  #nodes = [];
  /** The marks that wait for a partner. Each is in `#nodes` as text, at its `index`. */
  #open = [];
  /** For each length, where the runs of that many backticks begin, last first. */
  #backticks = new Map();

  constructor(text) {
    this.#text = text;
    for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run.length)) this.#backticks.set(run.length, []);
      this.#backticks.get(run.length).push(index);
    }
  }

  parse() {
    for (;;) {
      MARK.lastIndex = this.#at;
      const found = MARK.exec(this.#text);
      this.#nodes.push(this.#text.slice(this.#at, found?.index));
      if (!found) return joinText(this.#nodes);
      this.#at = MARK.lastIndex;
      this.#read(found[0], found.index);
    }
  }

  #read(mark, start) {
    if (mark.startsWith("\\")) this.#nodes.push(mark[1]);
    else if (mark.startsWith("`")) this.#readCode(mark);
    else if (EMPHASIS.test(mark)) this.#readEmphasis(mark, start);
    else if (isBracket(mark)) this.#wait(mark);
    else if (mark === "]") this.#readLink();
    else if (mark.startsWith("http") && this.#lastOpen(isBracket) < 0)
      this.#nodes.push(link([mark], mark));
    else this.#nodes.push(mark);
  }

  #readCode(run) {
    const starts = this.#backticks.get(run.length) ?? [];
    while (starts.at(-1) < this.#at) starts.pop();
    if (!starts.length) {
      this.#nodes.push(run);
      return;
    }
    const code = this.#text.slice(this.#at, starts.at(-1));
    this.#nodes.push(node("code", [code.replace(/^ (.+) $/s, "$1")]));
    this.#at = starts.at(-1) + run.length;
  }

  /** This is stricter than CommonMark, so that 2*3*4 and x**2 + y**2 keep their operators. */
  #readEmphasis(run, start) {
    const [before, after] = [this.#text[start - 1] ?? " ", this.#text[this.#at] ?? " "];
    const word = run[0] === "_" ? /[\p{L}\p{N}]/u : /[A-Za-z\d]/;
    const isInWord = run === "**" ? /\d/.test(after) : word.test(after);
    const canClose = !/[\s([]/.test(before) && !isInWord;
    const canOpen = !/\s/.test(after) && !word.test(before) && !/[)\]]/.test(before);
    const rest = canClose ? this.#closeEmphasis(run) : run;
    if (rest && canOpen) this.#wait(rest);
    else this.#nodes.push(rest);
  }

  /** Returns what is left of the run. Three stars may close two marks, or be closed by two. */
  #closeEmphasis(run) {
    const place = this.#lastOpen((mark) => mark[0] === run[0]);
    if (place < 0) return run;
    const { mark } = this.#open[place];
    const used = Math.min(mark.length, run.length, 2);
    const children = this.#takeSince(place);
    if (mark.length > used) this.#wait(mark.slice(used));
    this.#nodes.push(node(run === "~~" ? "del" : used === 2 ? "strong" : "em", children));
    return this.#closeEmphasis(run.slice(used));
  }

  /** An image becomes a link too, since loading it would send its address to another server. */
  #readLink() {
    const place = this.#lastOpen(isBracket);
    DESTINATION.lastIndex = this.#at;
    const found = place >= 0 && DESTINATION.exec(this.#text);
    if (!found) {
      if (place >= 0) this.#open.splice(place, 1);
      this.#nodes.push("]");
      return;
    }
    const [, address, title] = found;
    const label = this.#takeSince(place);
    this.#nodes.push(link(label.length ? label : [address], address, title));
    this.#open = this.#open.filter(({ mark }) => !isBracket(mark));
    this.#at = DESTINATION.lastIndex;
  }

  #wait(mark) {
    this.#open.push({ mark, index: this.#nodes.push(mark) - 1 });
    if (this.#open.length > MAX_OPEN_MARKS) this.#open.shift();
  }

  #lastOpen(test) {
    return this.#open.findLastIndex(({ mark }) => test(mark));
  }

  /** Removes an open mark and returns all that follows it. Marks still open in there stay text. */
  #takeSince(place) {
    const [{ index }] = this.#open.splice(place);
    return joinText(this.#nodes.splice(index).slice(1));
  }
}

const isBracket = (mark) => mark.endsWith("[");

/** The tooltip has the address, since a link's label may say anything. */
const link = (label, href, title = "") =>
  node("a", label, { href, title: href + title, target: "_blank", rel: "noreferrer" });

function joinText(nodes) {
  const joined = [];
  for (const each of nodes.filter(Boolean)) {
    const follows = typeof each === "string" && typeof joined.at(-1) === "string";
    joined.push(follows ? joined.pop() + each : each);
  }
  return joined;
}
