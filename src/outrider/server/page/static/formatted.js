// Shows Markdown that is still arriving. Text only ever becomes text nodes.

import { html } from "./dom.js";
import { parseBlocks } from "./markdown.js";

// A long block is drawn again only once it has grown by this share, which keeps the total linear.
const GROWTH_TO_REDRAW = 1 / 500;

export class FormattedText {
  element = html("div", { class: "formatted", dir: "auto" });
  /** The text after the blocks that no more text can change. Only this is parsed again. */
  #tail = "";
  #lastSettled = null;
  #undrawn = 0;

  add(text) {
    this.#tail += text;
    this.#undrawn += text.length;
    if (this.#undrawn > GROWTH_TO_REDRAW * this.#tail.length) this.draw();
  }

  draw() {
    const lines = this.#tail.split("\n");
    const blocks = parseBlocks(lines.map((line) => line.replace(/\r$/, "")));
    const first = this.#lastSettled ? this.#lastSettled.nextSibling : this.element.firstChild;
    const elements = update(this.element, first, blocks);
    // Two whole lines decide where a block begins, since a table is known by its second.
    const settled = blocks.findLastIndex((block) => block.line + 2 < lines.length);
    if (settled > 0) {
      this.#lastSettled = elements[settled - 1];
      this.#tail = lines.slice(blocks[settled].line).join("\n");
    }
    this.#undrawn = 0;
  }
}

/**
 * Makes the children of `parent`, from `first` on, match the nodes, and returns them. Those that
 * still fit are kept, so that a reader can select text or click a link while the reply grows.
 */
function update(parent, first, nodes) {
  let next = first;
  const children = nodes.map((node) => {
    const isText = typeof node === "string";
    const fits = next?.nodeName.toLowerCase() === (isText ? "#text" : node.tag);
    const child = fits ? next : parent.insertBefore(isText ? new Text() : html(node.tag), next);
    next = child.nextSibling;
    if (isText) {
      if (node.startsWith(child.data)) child.appendData(node.slice(child.length));
      else child.data = node;
    } else {
      for (const [name, value] of Object.entries(node.attributes)) {
        if (child.getAttribute(name) !== value) child.setAttribute(name, value);
      }
      update(child, child.firstChild, node.children);
    }
    return child;
  });
  while (next) {
    const unwanted = next;
    next = next.nextSibling;
    unwanted.remove();
  }
  return children;
}
