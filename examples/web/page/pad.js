// The drawing area, for a finger, a pen or a mouse.

import { paint } from "./strokes.js";

export class Pad {
  strokes = [];
  #canvas;
  #onChange;
  #pointer;

  /** `onChange` is called after each stroke, and when the pad is cleared. */
  constructor(canvas, onChange) {
    this.#canvas = canvas;
    this.#onChange = onChange;
    canvas.onpointerdown = (event) => {
      if (this.#pointer !== undefined || event.button) return; // a second finger, or a right click
      this.#pointer = event.pointerId;
      canvas.setPointerCapture(event.pointerId);
      this.strokes.push([]);
      this.#extend(event);
    };
    // Or Chromium takes a quick stroke for a fling, and spends the next tap on stopping it.
    canvas.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
    canvas.onpointermove = (event) => this.#extend(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      if (event.pointerId !== this.#pointer) return;
      this.#pointer = undefined;
      onChange();
    };
  }

  clear() {
    this.strokes = [];
    this.#pointer = undefined;
    this.#paint();
    this.#onChange();
  }

  #extend({ pointerId, clientX, clientY }) {
    if (pointerId !== this.#pointer) return;
    const { left, top, width, height } = this.#canvas.getBoundingClientRect();
    const point = [(clientX - left) / width, (clientY - top) / height];
    this.strokes.at(-1).push(point.map((place) => Math.min(Math.max(place, 0), 1)));
    this.#paint();
  }

  #paint() {
    paint(this.#canvas, this.strokes, getComputedStyle(this.#canvas).color);
  }
}
