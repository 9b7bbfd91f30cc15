// What must be known of a graph, and onnxruntime does not tell.

import { OnnxgradError } from "./errors.js";
import { delimitedFields } from "./protobuf.js";

export interface Contents {
  /** onnxruntime-web must be given these in advance. */
  dataFiles: string[];
  /** The names of the Reshape nodes, some of which are checks of the batch. */
  reshapes: string[];
}

type Kind = "model" | "function" | "graph" | "node" | "attribute" | "sparse" | "tensor" | "entry";

/** By their numbers in onnx.proto, the fields that lead to nodes and to `external_data`. */
const LEADS: Record<Kind, Record<number, Kind>> = {
  model: { 7: "graph", 25: "function" },
  function: { 7: "node", 11: "attribute" },
  graph: { 1: "node", 5: "tensor", 15: "sparse" },
  node: { 5: "attribute" },
  attribute: { 5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse" },
  sparse: { 1: "tensor", 2: "tensor" },
  tensor: { 13: "entry" },
  entry: {},
};
const [ENTRY_KEY, ENTRY_VALUE, NODE_NAME, NODE_OPERATOR] = [1, 2, 3, 4];
const NOT_PLAIN = /^\.{0,2}$|[/\\:\0]/;

export function contentsOf(graph: Uint8Array, file: string): Contents {
  const [dataFiles, reshapes] = [new Set<string>(), new Set<string>()];
  const decoder = new TextDecoder();

  function visit(bytes: Uint8Array, kind: Kind): void {
    const fields = [...delimitedFields(bytes, file)];
    const text = (wanted: number) => decoder.decode(new Map(fields).get(wanted));
    if (kind === "entry" && text(ENTRY_KEY) === "location") dataFiles.add(text(ENTRY_VALUE));
    if (kind === "node" && text(NODE_OPERATOR) === "Reshape") reshapes.add(text(NODE_NAME));
    for (const [field, content] of fields) {
      const inner = LEADS[kind][field];
      if (inner) visit(content, inner);
    }
  }

  visit(graph, "model");
  const outside = [...dataFiles].find((name) => NOT_PLAIN.test(name));
  if (outside !== undefined) {
    const reason = "which is not a plain name inside its folder";
    throw new OnnxgradError("FORMAT", `${file} names the data file '${outside}', ${reason}`);
  }
  return { dataFiles: [...dataFiles], reshapes: [...reshapes] };
}
