// The safetensors layout: the length of a JSON header, the header, and the tensors' bytes.

import { OnnxgradError } from "./errors.js";
import { fields, isSize, isText, listOf, parseRecord, recordOf } from "./json.js";
import { ARRAYS, type NumberType, sizeOf } from "./tensors.js";

export interface Stored {
  type: NumberType;
  dims: readonly number[];
  bytes: Uint8Array;
}

export interface TensorFile {
  tensors: Map<string, Stored>;
  metadata: Record<string, string>;
}

interface Described {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

const LENGTH_BYTES = 8;
const DTYPES = new Map<NumberType, string>([
  ["float16", "F16"],
  ["float32", "F32"],
  ["float64", "F64"],
  ["int32", "I32"],
  ["int64", "I64"],
]);
const isDescribed = fields({
  dtype: isText,
  shape: listOf(isSize),
  data_offsets: (pair) => listOf(isSize)(pair) && (pair as number[]).length === 2,
});

export function decode(file: Uint8Array, what: string): TensorFile {
  const refuse = (reason: string) => new OnnxgradError("STATE", `${what} is damaged: ${reason}`);
  const view = new DataView(file.buffer, file.byteOffset, file.byteLength);
  const length = file.length < LENGTH_BYTES ? Infinity : Number(view.getBigUint64(0, true));
  if (LENGTH_BYTES + length > file.length) throw refuse("it is truncated, or not safetensors");
  const header = parseRecord(file.subarray(LENGTH_BYTES, LENGTH_BYTES + length));
  if (!header) throw refuse("its header is not a JSON object");
  const metadata = header.__metadata__ ?? {};
  if (!recordOf(isText)(metadata)) throw refuse("its metadata is malformed");

  const entries = Object.entries(header).filter(([name]) => name !== "__metadata__");
  const malformed = entries.find(([, entry]) => !isDescribed(entry));
  if (malformed) throw refuse(`the entry of '${malformed[0]}' is malformed`);
  const inOrder = (entries as [string, Described][]).sort(
    ([, { data_offsets: a }], [, { data_offsets: b }]) => a[0] - b[0] || a[1] - b[1],
  );

  const body = file.subarray(LENGTH_BYTES + length);
  const tensors = new Map<string, Stored>();
  let reached = 0;
  for (const [name, { dtype, shape, data_offsets }] of inOrder) {
    const [start, end] = data_offsets;
    const type = [...DTYPES].find(([, known]) => known === dtype)?.[0];
    if (!type) throw refuse(`'${name}' is of type ${dtype}, which no state has`);
    if (start !== reached || end - start !== sizeOf(shape) * ARRAYS[type].BYTES_PER_ELEMENT) {
      throw refuse(`the offsets of '${name}' do not fit its shape and its neighbours`);
    }
    if (end > body.length) throw refuse(`it is truncated within '${name}'`);
    tensors.set(name, { type, dims: shape, bytes: body.subarray(start, end) });
    reached = end;
  }
  if (reached !== body.length) throw refuse("it has bytes after its last tensor");
  return { tensors, metadata: metadata as Record<string, string> };
}

export function encode({ tensors, metadata }: TensorFile): Uint8Array<ArrayBuffer> {
  // With the widest types first and a padded header, every tensor is aligned.
  const width = ({ type }: Stored) => ARRAYS[type].BYTES_PER_ELEMENT;
  const inOrder = [...tensors].sort(([, a], [, b]) => width(b) - width(a));
  let end = 0;
  const entries = inOrder.map(([name, { type, dims, bytes }]) => [
    name,
    { dtype: DTYPES.get(type), shape: dims, data_offsets: [end, (end += bytes.length)] },
  ]);
  const json = JSON.stringify(Object.fromEntries([["__metadata__", metadata], ...entries]));
  const header = new TextEncoder().encode(json);
  const length = Math.ceil(header.length / 8) * 8;

  let at = LENGTH_BYTES + length;
  const file = new Uint8Array(at + end).fill(" ".charCodeAt(0), 0, at);
  new DataView(file.buffer).setBigUint64(0, BigInt(length), true);
  file.set(header, LENGTH_BYTES);
  for (const [, { bytes }] of inOrder) {
    file.set(bytes, at);
    at += bytes.length;
  }
  return file;
}
