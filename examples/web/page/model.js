// The digits model, over the onnxgrad package.

import { Trainer } from "onnxgrad";
import * as ort from "onnxruntime-web/wasm";
import { pixelsOf, SIDE } from "./strokes.js";

export const DIGITS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];
const BATCH_SIZE = 32;

export const openTrainer = () => Trainer.open(ort, "digits");

export const exampleOf = (strokes, label) => ({ strokes, label, pixels: pixelsOf(strokes) });

function imagesOf(examples) {
  const data = Float32Array.from(examples.flatMap(({ pixels }) => pixels));
  return { data, dims: [examples.length, 1, SIDE, SIDE] };
}

/** One step on a random batch of the examples. Gives its loss. */
export async function learn(trainer, examples) {
  const pool = [...examples];
  const draw = () => pool.splice(Math.floor(Math.random() * pool.length), 1)[0];
  const chosen = Array.from({ length: Math.min(pool.length, BATCH_SIZE) }, draw);
  const labels = BigInt64Array.from(chosen, ({ label }) => BigInt(label));
  const { loss } = await trainer.step({
    x: imagesOf(chosen),
    target: { data: labels, dims: [chosen.length] },
  });
  return loss;
}

/** For each example, the likeliest digit and the chance of each. */
export async function guess(trainer, examples) {
  if (!examples.length) return [];
  const { logits } = await trainer.predict({ x: imagesOf(examples) });
  return examples.map((_, row) => {
    const scores = DIGITS.map((digit) => logits.data[row * DIGITS.length + digit]);
    const best = Math.max(...scores);
    const odds = scores.map((score) => Math.exp(score - best));
    const sum = odds.reduce((a, b) => a + b);
    return { digit: scores.indexOf(best), chances: odds.map((each) => each / sum) };
  });
}
