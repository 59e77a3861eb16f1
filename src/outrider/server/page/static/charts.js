// Small charts. Each has its numbers in words too, for readers who cannot see it.

import { html, svg } from "./dom.js";

const WIDTH = 328;
const HEIGHT = 96;
const [LEFT, TOP, BOTTOM] = [44, 6, HEIGHT - 16];

/** Axes for values at 1, 2, 3 and so on, from zero up to `top`. */
export class Plot {
  #xMax;
  #top;

  constructor({ xMax, top, tick, description }) {
    this.#xMax = xMax;
    this.#top = top;
    const attributes = { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" };
    this.element = svg("svg", { ...attributes, "aria-label": description });
    for (const value of [0, top / 2, top]) {
      const y = this.#y(value);
      this.element.append(
        svg("line", { class: "rule", x1: LEFT, x2: WIDTH, y1: y, y2: y }),
        svg("text", { x: LEFT - 6, y: y + 3, "text-anchor": "end" }, tick(value)),
      );
    }
    const every = xMax <= 12 ? 1 : Math.ceil(xMax / 8);
    for (let place = 1; place <= xMax; place++) {
      if (place > 1 && place % every) continue;
      this.element.append(
        svg("text", { x: this.#x(place), y: HEIGHT - 3, "text-anchor": "middle" }, place),
      );
    }
  }

  columns(values, kind, title) {
    const width = (0.68 * (WIDTH - LEFT)) / this.#xMax;
    values.forEach((value, index) => {
      if (!value) return;
      const y = this.#y(value);
      const box = { x: this.#x(index + 1) - width / 2, y, width, height: BOTTOM - y, rx: 1.5 };
      this.element.append(svg("rect", { class: kind, ...box }, svg("title", {}, title(index))));
    });
    return this;
  }

  curve(values, title) {
    const points = values.map((value, index) => [this.#x(index + 1), this.#y(value)]);
    const r = values.length > 16 ? 1.25 : 2.25;
    this.element.append(
      svg("polyline", { class: "curve", points: points.join(" ") }),
      ...points.map(([cx, cy], index) =>
        svg("circle", { class: "dot", cx, cy, r }, svg("title", {}, title(index))),
      ),
    );
    return this;
  }

  #x(place) {
    return LEFT + ((place - 0.5) * (WIDTH - LEFT)) / this.#xMax;
  }

  #y(value) {
    return BOTTOM - (value / this.#top) * (BOTTOM - TOP);
  }
}

/** The least round number that is no smaller, and whose half is round too. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value);
}

/** One bar of parts, and its key. A part is `{ label, value, fill }`. */
export function stack(parts, write) {
  const total = parts.reduce((all, part) => all + part.value, 0);
  const bar = html("div", { class: "stack", "aria-hidden": true });
  for (const { value, fill } of parts.filter((part) => part.value > 0)) {
    bar.appendChild(html("span", { class: `fill ${fill}` })).style.flex =
      `${(100 * value) / total} 0 2px`;
  }
  const keyed = ({ label, fill }) => html("span", {}, html("i", { class: `fill ${fill}` }), label);
  return [bar, rows(parts.map((part) => [keyed(part), write(part.value)]))];
}

export function rows(pairs) {
  return html("dl", { class: "rows" }, ...pairs.map(pair));
}

export const pair = ([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value));
export const caption = (text) => html("p", { class: "caption" }, text);
