// Builds elements. Strings always become text nodes, so nothing is ever parsed as markup.

export const $ = (selector, within = document) => within.querySelector(selector);

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Tells screen readers of a whole text, since token by token would swamp them. */
export function announce(text) {
  $("#announcer").textContent = text;
}
