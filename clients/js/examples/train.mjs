// node train.mjs FOLDER BATCHES.json OUT_STATE [onnxruntime-node | onnxruntime-web]
//
// Makes one step for each batch, prints the losses as JSON and saves the state.
// BATCHES.json is a list of batches: [{"x": {"type": "float32", "dims": [2, 1], "data": [0.5, 1]}}]

import { readFile } from "node:fs/promises";
import { Trainer } from "onnxgrad";

const [folder, batchesPath, statePath, runtime = "onnxruntime-node"] = process.argv.slice(2);
if (!statePath) {
  console.error("usage: node train.mjs FOLDER BATCHES.json OUT_STATE [onnxruntime-web]");
  process.exit(2);
}

const ort = await import(runtime);
const trainer = await Trainer.open(ort, folder);
const losses = [];
for (const batch of JSON.parse(await readFile(batchesPath, "utf8"))) {
  const tensors = Object.entries(batch).map(([name, { type, data, dims }]) => [
    name,
    new ort.Tensor(type, data, dims),
  ]);
  losses.push((await trainer.step(Object.fromEntries(tensors))).loss);
}
await trainer.saveState(statePath);
await trainer.close();
console.log(JSON.stringify(losses));
