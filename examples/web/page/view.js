// Puts the model's results on the page.

import { DIGITS } from "./model.js";
import { fitted, paint } from "./strokes.js";

export const byId = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function build(onLabel) {
  for (const digit of DIGITS) {
    byId("labels").append(make("button", { onclick: () => onLabel(digit) }, digit));
    byId("chances").append(make("label", {}, digit, make("progress", { value: 0 })));
  }
}

export function notify(text) {
  byId("notice").textContent = text;
}

export function showGuess(guess) {
  byId("guess").value = guess?.digit ?? "–";
  for (const [digit, bar] of byId("chances").querySelectorAll("progress").entries()) {
    bar.value = guess?.chances[digit] ?? 0;
  }
}

export function showLosses(losses, stepCount) {
  const highest = Math.max(...losses, 1e-6);
  const across = 100 / Math.max(losses.length - 1, 1);
  const points = losses.map((loss, i) => `${i * across},${100 - (100 * loss) / highest}`);
  byId("curve").firstElementChild.setAttribute("points", points.join(" "));
  byId("progress").textContent = losses.length
    ? `Step ${stepCount}, loss ${losses.at(-1).toFixed(3)}`
    : "The loss will appear here.";
}

// Kept for each example, since a button that is replaced under a finger loses the tap.
const tiles = new WeakMap();

function tileOf(example, onRemove) {
  if (!tiles.has(example)) {
    const picture = make("canvas", { width: 96, height: 96 });
    paint(picture, fitted(example.strokes), getComputedStyle(document.body).color, 0.08);
    const button = make("button", { onclick: () => onRemove(example) }, picture, make("span"));
    tiles.set(example, make("li", {}, button));
  }
  return tiles.get(example);
}

export function showExamples(examples, guesses, onRemove) {
  const list = byId("drawings");
  const wanted = examples.map((example) => tileOf(example, onRemove));
  if (
    wanted.length !== list.children.length ||
    wanted.some((tile, i) => tile !== list.children[i])
  ) {
    list.replaceChildren(...wanted);
  }
  let right = 0;
  for (const [i, { label }] of examples.entries()) {
    const [button, { digit }] = [wanted[i].firstChild, guesses[i]];
    button.className = digit === label ? "right" : "wrong";
    button.lastChild.textContent = digit === label ? `${label} ✓` : `${label}, not ${digit}`;
    button.setAttribute("aria-label", `Remove this ${label}, which is read as ${digit}`);
    if (digit === label) right++;
  }
  byId("score").textContent = examples.length
    ? `${right} of ${examples.length} read right. Tap one to remove it.`
    : "Add a few drawings of each digit, then train.";
}
