// Checking a batch before a graph sees it.

import type { Tensor } from "onnxruntime-common";
import { OnnxgradError, quoted } from "./errors.js";
import { isRecord, isSize, isText, listOf } from "./json.js";
import type { Input, Limit } from "./manifest.js";
import {
  ARRAYS,
  bytesOf,
  type NumberType,
  type Runtime,
  sizeOf,
  type Tensors,
  tensorOf,
  valuesOf,
} from "./tensors.js";

/** Each input by its name: an onnxruntime `Tensor`, or any object with its `data` and `dims`. */
export type Batch = Readonly<
  Record<
    string,
    { readonly data: ArrayBufferView | readonly string[]; readonly dims: readonly number[] }
  >
>;

interface Entry {
  /** The class of the data. */
  holder: string;
  type: unknown;
  data: Uint8Array | unknown[];
  dims: readonly number[];
}

const refuse = (message: string) => new OnnxgradError("BATCH", message);

/** Copies the named inputs at once, since the caller may fill its arrays again while a call waits. */
export function copyOf(batch: Batch, names: string[], tolerated: string[]): Map<string, Entry> {
  if (!isRecord(batch)) throw refuse(`a batch is an object with the keys ${quoted(names)}`);
  const missing = names.filter((name) => !Object.hasOwn(batch, name));
  const unknown = Object.keys(batch).filter((key) => ![...names, ...tolerated].includes(key));
  const faults = [
    ...(missing.length ? [`lacks ${quoted(missing)}`] : []),
    ...(unknown.length ? [`has the unknown ${quoted(unknown)}`] : []),
  ];
  if (faults.length) throw refuse(`the batch ${faults.join(" and ")}: it takes ${quoted(names)}`);
  return new Map(names.map((name) => [name, entryOf(name, batch[name])]));
}

function entryOf(name: string, value: unknown): Entry {
  const given = isRecord(value) ? value : {};
  if ((given.location ?? "cpu") !== "cpu") {
    throw refuse(`'${name}' is disposed or on a device: give it in the host's memory`);
  }
  const { type, data, dims } = given;
  if (!(ArrayBuffer.isView(data) || Array.isArray(data)) || !listOf(isSize)(dims)) {
    throw refuse(
      `'${name}' must be a tensor, or { data, dims } with a typed array and whole sizes`,
    );
  }
  return {
    holder: Object.prototype.toString.call(data).slice("[object ".length, -1),
    type,
    data: Array.isArray(data) ? [...data] : bytesOf(data).slice(),
    dims: [...(dims as number[])],
  };
}

export function feedsOf(
  ort: Runtime,
  batch: Map<string, Entry>,
  inputs: Record<string, Input>,
  limits: Record<string, Limit> = {},
): Tensors {
  const feeds: Tensors = new Map();
  let hasRows = false;
  for (const [name, entry] of batch) {
    const input = inputs[name];
    if (!input) throw new OnnxgradError("FORMAT", `the graph has no tensor input '${name}'`);
    checkType(name, entry, input.dtype);
    checkShape(name, entry, input);
    // Without rows, a loss is 0 and some kernels hang. A later input, such as a cache, may be empty.
    if (!hasRows && !entry.data.length) throw refuse(`'${name}' is empty`);
    hasRows ||= entry.dims.length > 0;
    const tensor = Array.isArray(entry.data)
      ? new ort.Tensor("string", entry.data as string[], entry.dims)
      : tensorOf(ort, input.dtype as NumberType, entry.data, entry.dims);
    if (Object.hasOwn(limits, name)) checkLimit(name, tensor, limits[name]!);
    feeds.set(name, tensor);
  }
  return feeds;
}

function checkType(name: string, { holder, type, data }: Entry, dtype: string): void {
  if (dtype !== "string" && !Object.hasOwn(ARRAYS, dtype)) {
    throw refuse(`'${name}' is of type ${dtype}, which onnxruntime's JavaScript cannot hold`);
  }
  const wanted = dtype === "string" ? "Array of strings" : ARRAYS[dtype as NumberType].name;
  const given = Array.isArray(data) && data.every(isText) ? "Array of strings" : holder;
  const fits = given === wanted || (dtype === "float16" && given === "Float16Array");
  if (!fits || (type ?? dtype) !== dtype) {
    throw refuse(`'${name}' must be ${dtype} (${wanted}), not ${fits ? type : given}`);
  }
}

function checkShape(name: string, { data, dims }: Entry, { dtype, shape }: Input): void {
  const fits = (size: number | string, axis: number) => isText(size) || size === dims[axis];
  if (shape && (shape.length !== dims.length || !shape.every(fits))) {
    throw refuse(`'${name}' must have shape [${shape.join(", ")}], not [${dims.join(", ")}]`);
  }
  const width = Array.isArray(data) ? 1 : ARRAYS[dtype as NumberType].BYTES_PER_ELEMENT;
  const [count, wanted] = [data.length / width, sizeOf(dims)];
  if (count !== wanted) {
    throw refuse(`'${name}' has ${count} values, but its shape [${dims.join(", ")}] has ${wanted}`);
  }
}

// GPU kernels do not check indices.
function checkLimit(name: string, tensor: Tensor, { least, most, ignored }: Limit): void {
  const values = valuesOf(tensor);
  for (let i = 0; i < values.length; i++) {
    const value = values[i]!;
    if (!(value >= least && value <= most) && Number(value) !== ignored) {
      throw refuse(`'${name}' holds ${value}, which is outside ${least} to ${most}`);
    }
  }
}
