// manifest.json, which says which input of the graphs is which.

import { OnnxgradError } from "./errors.js";
import { type Folder, isMissing } from "./files.js";
import {
  type Check,
  fields,
  isSize,
  isText,
  listOf,
  optional,
  parseRecord,
  recordOf,
} from "./json.js";

export const FORMAT = 1;

export interface Input {
  dtype: string;
  /** A string stands for any size, and null for any rank. */
  shape: readonly (number | string)[] | null;
}

export interface Limit {
  least: number;
  most: number;
  ignored?: number | null;
}

export interface Manifest {
  batch: string[];
  loss: string;
  state: Record<string, string>;
  weights: string[];
  learning_rate: string;
  metrics?: Record<string, string>;
  inputs?: Record<string, Input>;
  predict?: { inputs: Record<string, Input>; outputs: string[]; limits?: Record<string, Limit> };
  gradient_norm?: string;
  limits?: Record<string, Limit>;
  webgpu_cpu_nodes?: Record<string, string[]>;
  shared_weights?: string;
  [other: string]: unknown;
}

const isNumber: Check = (value) => typeof value === "number";
const isShape = listOf((size) => isSize(size) || isText(size));
const areInputs = recordOf(fields({ dtype: isText, shape: (s) => s === null || isShape(s) }));
const isLimit = fields({ least: isNumber, most: isNumber, ignored: (c) => isNumber(c ?? 0) });
const areLimits = optional(recordOf(isLimit));

const KEYS: Record<string, Check> = {
  format: (value) => value === FORMAT,
  batch: listOf(isText),
  loss: isText,
  state: recordOf(isText),
  weights: listOf(isText),
  learning_rate: isText,
  metrics: optional(recordOf(isText)),
  inputs: optional(areInputs),
  predict: optional(fields({ inputs: areInputs, outputs: listOf(isText), limits: areLimits })),
  gradient_norm: optional(isText),
  limits: areLimits,
  webgpu_cpu_nodes: optional(recordOf(listOf(isText))),
  shared_weights: optional(isText),
};

export async function readManifest(folder: Folder): Promise<Manifest> {
  const bytes = await folder.read("manifest.json").catch((cause: Error) => {
    if (!isMissing(cause)) throw cause;
    throw new OnnxgradError("FORMAT", `not an exported folder: ${cause.message}`, { cause });
  });
  const refuse = (reason: string) =>
    new OnnxgradError("FORMAT", `manifest.json is not that of an onnxgrad export: ${reason}`);
  const record = parseRecord(bytes);
  if (!record) throw refuse("it is not a JSON object");
  refuseNewer(record.format, "manifest.json");
  for (const [key, isValid] of Object.entries(KEYS)) {
    if (!isValid(record[key])) throw refuse(`'${key}' is missing or malformed`);
  }
  const manifest = record as Manifest;
  const { batch, inputs } = manifest;
  const undescribed = inputs && batch.find((name) => !Object.hasOwn(inputs, name));
  if (undescribed !== undefined) throw refuse(`'inputs' lacks '${undescribed}'`);
  return manifest;
}

export function refuseNewer(format: unknown, what: string): void {
  if (Number(format) > FORMAT) {
    const advice = "upgrade the onnxgrad package to read it";
    throw new OnnxgradError("FORMAT", `${what} has format ${format}, not ${FORMAT}: ${advice}`);
  }
}
