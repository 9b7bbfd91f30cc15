// node train.js FOLDER DATA.safetensors
// Makes one pass over the data, prints the losses and writes FOLDER/trained.safetensors.

import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as ort from "onnxruntime-web";
import { batches, openTrainer, readSafetensors, writeSafetensors } from "./client.js";

const [folder, dataPath] = process.argv.slice(2);
ort.env.wasm.numThreads = 1;

const trainer = await openTrainer(ort, (name) => readFile(join(folder, name)));
const losses = [];
for (const batch of batches(ort, readSafetensors(ort, await readFile(dataPath)), 32)) {
  losses.push(await trainer.step(batch));
}
await writeFile(join(folder, "trained.safetensors"), writeSafetensors(trainer.state).stream());
console.log(JSON.stringify(losses));
