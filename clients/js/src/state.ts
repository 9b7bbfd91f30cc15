// The tensors that one step hands to the next, on the host or on the device.

import type { Tensor } from "onnxruntime-common";
import { attempt, OnnxgradError } from "./errors.js";
import type { Manifest } from "./manifest.js";
import type { Stored } from "./safetensors.js";
import { readState, writeState } from "./state-files.js";
import {
  bytesOf,
  type NumberType,
  type Runtime,
  scalarOf,
  type Tensors,
  tensorOf,
  valuesOf,
} from "./tensors.js";

const EXPORTED = "state.safetensors";

export class State {
  readonly tensors: Tensors = new Map();
  readonly #ort: Runtime;
  readonly #manifest: Manifest;
  readonly #metadata: Record<string, string>;
  readonly #counter: string;
  /** In each tensor when it was loaded. A model may have some of its own, as in a mask. */
  readonly #infinities = new Map<string, number>();

  constructor(ort: Runtime, manifest: Manifest, exported: Uint8Array) {
    const { tensors, metadata } = readState(exported, EXPORTED, manifest);
    // It is called `step` unless the model has taken that name.
    const counter = [...tensors].find(
      ([name, { type, dims }]) =>
        type === "int64" && !dims.length && !manifest.weights.includes(name),
    );
    if (!counter) throw new OnnxgradError("STATE", `${EXPORTED} has no int64 scalar 'step'`);
    this.#ort = ort;
    this.#manifest = manifest;
    this.#metadata = metadata;
    this.#counter = counter[0];
    this.#load(tensors, EXPORTED);
  }

  get weights(): Tensors {
    return new Map(this.#manifest.weights.map((name) => [name, this.#get(name)]));
  }

  get stepCount(): number {
    return scalarOf(this.#get(this.#counter));
  }

  get learningRate(): number {
    return scalarOf(this.#get(this.#manifest.learning_rate));
  }

  set learningRate(rate: number) {
    const name = this.#manifest.learning_rate;
    const { type, dims } = this.#get(name);
    const tensor = typeof rate === "number" && new this.#ort.Tensor(type, [rate], dims);
    if (!tensor || !isRate(scalarOf(tensor))) {
      throw new OnnxgradError(
        "USAGE",
        `the learning rate must be a finite number from 0, not ${rate}`,
      );
    }
    this.tensors.set(name, tensor);
  }

  /** Takes all of a step's results, or none. */
  advance(next: Tensors): void {
    for (const [name, tensor] of next) {
      if (tensor.location === "cpu" && hasDiverged(tensor, this.#get(name))) {
        throw new OnnxgradError("NON_FINITE", `the step would make '${name}' NaN or infinite`);
      }
    }
    this.#replace(next);
  }

  restore(bytes: Uint8Array, what: string): void {
    const { tensors } = readState(bytes, what, this.#manifest);
    const kindOf = ({ type, dims }: Stored | Tensor) => `${type} [${dims.join(", ")}]`;
    for (const [name, stored] of tensors) {
      const [given, wanted] = [kindOf(stored), kindOf(this.#get(name))];
      if (given !== wanted) {
        throw new OnnxgradError("STATE", `${what} has '${name}' as ${given}, not ${wanted}`);
      }
    }
    this.#load(tensors, what);
  }

  async save(): Promise<Uint8Array<ArrayBuffer>> {
    await this.moveToHost();
    const tensors = new Map<string, Stored>();
    for (const [name, tensor] of this.tensors) {
      // Steps on a device are not checked for these, and the file could replace a sound one.
      if (hasNaN(tensor) || infinitiesIn(tensor) > this.#infinities.get(name)!) {
        throw new OnnxgradError("NON_FINITE", `'${name}' has become NaN or infinite`);
      }
      const bytes = bytesOf(tensor.data as ArrayBufferView);
      tensors.set(name, { type: tensor.type as NumberType, dims: tensor.dims, bytes });
    }
    return writeState({ tensors, metadata: this.#metadata });
  }

  async moveToHost(): Promise<void> {
    for (const [name, tensor] of this.tensors) {
      await attempt("RUNTIME", `read '${name}' from the device`, () => tensor.getData(true));
    }
  }

  dispose(): void {
    for (const tensor of this.tensors.values()) tensor.dispose();
    this.tensors.clear();
  }

  #load(stored: Map<string, Stored>, what: string): void {
    const refuse = (reason: string) => new OnnxgradError("STATE", `${what} has ${reason}`);
    const tensors: Tensors = new Map();
    for (const [name, { type, bytes, dims }] of stored) {
      const tensor = tensorOf(this.#ort, type, bytes, dims);
      if (hasNaN(tensor)) throw refuse(`NaN in '${name}'`);
      const isSetting = name === this.#counter || name === this.#manifest.learning_rate;
      if (isSetting && !isRate(scalarOf(tensor))) throw refuse(`${scalarOf(tensor)} as '${name}'`);
      tensors.set(name, tensor);
    }
    for (const [name, tensor] of tensors) this.#infinities.set(name, infinitiesIn(tensor));
    this.#replace(tensors);
  }

  #replace(tensors: Tensors): void {
    for (const [name, tensor] of tensors) {
      this.tensors.get(name)?.dispose();
      this.tensors.set(name, tensor);
    }
  }

  #get(name: string): Tensor {
    return this.tensors.get(name)!;
  }
}

const isRate = (value: number) => value >= 0 && value < Infinity;

function hasNaN(tensor: Tensor): boolean {
  const values = valuesOf(tensor);
  for (let i = 0; i < values.length; i++) if (Number.isNaN(values[i])) return true;
  return false;
}

function infinitiesIn(tensor: Tensor): number {
  const values = valuesOf(tensor);
  let count = 0;
  for (let i = 0; i < values.length; i++) if (Math.abs(Number(values[i])) === Infinity) count++;
  return count;
}

/** A model may hold infinities of its own, as in a mask, and those may stay. */
function hasDiverged(next: Tensor, old: Tensor): boolean {
  if (!next.type.startsWith("float")) return false;
  const [values, before] = [valuesOf(next), valuesOf(old)];
  for (let i = 0; i < values.length; i++) {
    if (!Number.isFinite(values[i]) && values[i] !== before[i]) return true;
  }
  return false;
}
