// Keeps the end of growing text in view, until the reader scrolls up.

// A reader who scrolls down to within this many pixels of the end wants to follow it again.
const NEAR_THE_END = 40;

/** Scrolls to the end whenever a size changes, be it by text, a keyboard or a turned phone. */
export class Follower {
  #scroller;
  #following = false;
  #lastTop = 0;

  constructor(scroller, content) {
    this.#scroller = scroller;
    scroller.addEventListener("scroll", () => this.#noteScroll());
    const observer = new ResizeObserver(() => this.#following && this.follow());
    for (const element of [scroller, content]) observer.observe(element);
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
  }

  rewind() {
    this.#following = false;
    this.#scroller.scrollTop = this.#lastTop = 0;
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const below = scrollHeight - scrollTop - clientHeight;
    // Text that gets shorter also moves the view up, but leaves it at the end.
    if (scrollTop < this.#lastTop && below > 2) this.#following = false;
    if (scrollTop > this.#lastTop && below < NEAR_THE_END) this.#following = true;
    this.#lastTop = scrollTop;
  }
}
