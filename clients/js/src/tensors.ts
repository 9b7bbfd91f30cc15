// The element types of tensors, and their values.

import type { InferenceSessionFactory, Tensor, TensorConstructor } from "onnxruntime-common";

/** The module `onnxruntime-web` or `onnxruntime-node`. */
export interface Runtime {
  readonly InferenceSession: InferenceSessionFactory;
  readonly Tensor: TensorConstructor;
  readonly env: { readonly versions: { readonly node?: string; readonly web?: string } };
}

export type Tensors = Map<string, Tensor>;

/** The array that holds each type. onnxruntime and NumPy give the types the same names. */
export const ARRAYS = {
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
} as const;

export type NumberType = keyof typeof ARRAYS;

export const sizeOf = (dims: readonly number[]) => dims.reduce((size, dim) => size * dim, 1);

export const bytesOf = ({ buffer, byteOffset, byteLength }: ArrayBufferView) =>
  new Uint8Array(buffer, byteOffset, byteLength);

/** A tensor with its own, aligned copy of the bytes. */
export function tensorOf(
  ort: Runtime,
  type: NumberType,
  bytes: Uint8Array,
  dims: readonly number[],
): Tensor {
  return new ort.Tensor(type, new ARRAYS[type](new Uint8Array(bytes).buffer), [...dims]);
}

export function valuesOf({ type, data }: Tensor): ArrayLike<number | bigint> {
  const areBits = type === "float16" && data instanceof Uint16Array;
  return areBits ? Float32Array.from(data, fromHalf) : (data as ArrayLike<number | bigint>);
}

export const scalarOf = (tensor: Tensor) => Number(valuesOf(tensor)[0]);

function fromHalf(bits: number): number {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}
