// What a state file must be to belong to an export.

import { crc32 } from "./crc32.js";
import { OnnxgradError, quoted } from "./errors.js";
import { isSame, parseRecord } from "./json.js";
import { FORMAT, type Manifest, refuseNewer } from "./manifest.js";
import { decode, encode, type Stored, type TensorFile } from "./safetensors.js";

const IDENTITY = ["model", "adaptation", "optimizer", "betas_crc32"];

export function readState(bytes: Uint8Array, what: string, manifest: Manifest): TensorFile {
  const refuse = (reason: string) => new OnnxgradError("STATE", `${what} ${reason}`);
  const { tensors, metadata } = decode(bytes, what);
  refuseNewer(metadata.format, what);
  const about = parseRecord(metadata.onnxgrad ?? "{}");
  if (!about) throw refuse("is damaged: its metadata 'onnxgrad' is not a JSON object");
  refuseNewer(about.format, what);
  if (metadata.crc32 !== undefined && metadata.crc32 !== checksumOf(tensors)) {
    throw refuse("is damaged: its tensors do not match its checksum");
  }
  if ((about.kind ?? "state") !== "state") throw refuse(`is a ${about.kind}, not an export's state`);
  const known = IDENTITY.filter((key) => key in about && key in manifest);
  const other = known.find((key) => !isSame(about[key], manifest[key]));
  if (other) throw refuse(`is from another export: its '${other}' differs from the manifest's`);

  const names = new Set([...Object.keys(manifest.state), ...manifest.weights]);
  names.add(manifest.learning_rate);
  const missing = [...names].filter((name) => !tensors.has(name));
  if (missing.length) throw refuse(`lacks ${quoted(missing)}`);
  const extra = [...tensors.keys()].filter((name) => !names.has(name));
  if (extra.length) throw refuse(`has ${quoted(extra)}, which this export does not`);
  return {
    tensors,
    metadata: metadata.onnxgrad ? metadata : { ...metadata, ...described(manifest) },
  };
}

export function writeState({ tensors, metadata }: TensorFile): Uint8Array<ArrayBuffer> {
  return encode({ tensors, metadata: { ...metadata, crc32: checksumOf(tensors) } });
}

/** For a state that has lost its metadata, which `onnxgrad apply` needs away from the folder. */
function described(manifest: Manifest): Record<string, string> {
  const keys = [...IDENTITY, "tied", "rules", "metadata", "weights"];
  const known = keys.map((key) => [key, manifest[key]]);
  const about = { format: FORMAT, kind: "state", ...Object.fromEntries(known) };
  return { format: String(FORMAT), onnxgrad: JSON.stringify(about) };
}

function checksumOf(tensors: Map<string, Stored>): string {
  let sum = 0;
  for (const [name, { bytes }] of tensors) {
    sum = (sum + crc32(bytes, crc32(new TextEncoder().encode(name)))) >>> 0;
  }
  return String(sum);
}
