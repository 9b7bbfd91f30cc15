// onnxruntime's errors, in the user's terms.

import { OnnxgradError } from "./errors.js";

const FAILED_NODE = /Name:'(.*?)' Status Message/s;
const COMPLAINT = /onnxgrad says: (.*)\.(?:\d*$|\/grad\/)/s;
const BAD_INDEX = /out of data bounds|Out of range value in index|Index out of range/;
const FAILED_CHECK = "cannot be less than -1, got -2";
const NO_KERNEL = /(?:Provider type|implementation) for (\w+)\S* node with name '(.*)'/;

/** A check in a graph is a Reshape that fails, with the complaint as its name. */
export function explainedRun(cause: unknown, reshapes: string[]): unknown {
  const named = FAILED_NODE.exec(String(cause))?.[1];
  // In WebAssembly the error lacks the node's name, so it may be any of the checks.
  const suspects = named ? [named] : String(cause).includes(FAILED_CHECK) ? reshapes : [];
  const complaints = [...new Set(suspects.flatMap((name) => COMPLAINT.exec(name)?.[1] ?? []))];
  if (!complaints.length && BAD_INDEX.test(String(cause))) {
    complaints.push("the batch holds a label or an index that is out of range");
  }
  if (!complaints.length) return cause;
  return new OnnxgradError("BATCH", complaints.join("; or "), { cause });
}

export function explainedLoad(cause: unknown): unknown {
  const [, operator, node] = NO_KERNEL.exec(String(cause)) ?? [];
  if (!operator) return cause;
  const reason = `this build of onnxruntime has no ${operator} for the types of the node '${node}'`;
  const hint = "'onnxruntime-web/webgpu' lacks float64, which the other builds have";
  return new Error(`${reason}. ${hint}`, { cause });
}
