// Numbers, as the page writes them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (value) => compact.format(value);
export const percent = (part, whole) => `${Math.round((100 * part) / whole)}%`;
export const rate = (value) => value.toFixed(value < 100 ? 1 : 0);
export const seconds = (value) => `${value.toFixed(2)} s`;
export const times = (value) => `${value.toFixed(2)}×`;
export const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function milliseconds(inSeconds) {
  const value = 1000 * inSeconds;
  return `${value.toFixed(value < 1 ? 2 : value < 100 ? 1 : 0)} ms`;
}
