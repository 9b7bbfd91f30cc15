// Enough of the protobuf wire format to walk through nested messages.

import { OnnxgradError } from "./errors.js";

const [VARINT, FIXED64, DELIMITED, FIXED32] = [0, 1, 2, 5];

/** The number and the bytes of each field that is a text or a message. */
export function* delimitedFields(bytes: Uint8Array, file: string): Generator<[number, Uint8Array]> {
  const damaged = () => new OnnxgradError("FORMAT", `${file} is truncated, or not an ONNX model`);
  let at = 0;
  const take = (length: number) => {
    if (!(at + length <= bytes.length)) throw damaged();
    return bytes.subarray(at, (at += length));
  };
  const varint = () => {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = take(1)[0]!;
      value += (byte % 128) * scale;
      if (byte < 128) return value;
    }
  };
  while (at < bytes.length) {
    const tag = varint();
    const wire = tag % 8;
    if (wire === DELIMITED) yield [Math.floor(tag / 8), take(varint())];
    else if (wire === VARINT) varint();
    else if (wire === FIXED32) take(4);
    else if (wire === FIXED64) take(8);
    else throw damaged();
  }
}
