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

/** Makes a change, and follows it down unless the reader has scrolled away. */
export function following(scroller, change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (!scroller.clientHeight) onceShown.observe(scroller);
  else if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** A scroller in a hidden view cannot move, so it catches up when it is shown. */
const onceShown = new ResizeObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.target.clientHeight)) {
    target.scrollTop = target.scrollHeight;
    onceShown.unobserve(target);
  }
});

/** For screen readers, which would be swamped if they were told of every token. */
export function announce(text) {
  $("#announcer").textContent = text;
}
