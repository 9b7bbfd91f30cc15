// Sessions on WebGPU, kept from the kernels that give wrong values.

import type { InferenceSession } from "onnxruntime-common";
import { attempt, OnnxgradError } from "./errors.js";
import type { Manifest } from "./manifest.js";
import type { Runtime, Tensors } from "./tensors.js";

// Even at the basic level, these would put together what the export has taken apart.
const FAULTY_FUSIONS = ["GemmSumFusion", "LayerNormFusion", "LayerNormFusionL1", "Pad_Fusion"];
const RIGHT_BUILD = "webgpu needs the module 'onnxruntime-web/webgpu', in a browser";

export async function requireWebGpu(ort: Runtime, manifest: Manifest): Promise<void> {
  if (!manifest.webgpu_cpu_nodes) {
    const reason = "manifest.json lacks 'webgpu_cpu_nodes', so WebGPU could give wrong values";
    throw new OnnxgradError("USAGE", `${reason}: export the model again`);
  }
  if (ort.env.versions.node && !globalThis.navigator?.gpu) {
    throw new OnnxgradError("USAGE", RIGHT_BUILD);
  }
  await attempt("RUNTIME", "start webgpu", async () => {
    if (!(await globalThis.navigator?.gpu?.requestAdapter()))
      throw new Error("there is no adapter");
  });
}

/** The outputs of train.onnx that stay on the device. WebGPU has no float64, and `step` is read. */
export function outputsOnDevice(manifest: Manifest, state: Tensors): string[] {
  const floats = Object.entries(manifest.state).filter(
    ([name]) => state.get(name)?.type === "float32",
  );
  return floats.map(([, output]) => output);
}

export async function startOnWebGpu(
  start: (options: InferenceSession.SessionOptions) => Promise<InferenceSession>,
  cpuNodes: string[],
  onDevice: string[],
): Promise<InferenceSession> {
  let isHeeded = false;
  const provider = {
    name: "webgpu",
    preferredLayout: "NCHW", // the channels-last kernels are wrong for some grouped convolutions
    validationMode: "basic", // without it, work past a limit of the device goes wrong silently
    // The other builds of onnxruntime-web accept this option, and never look at it.
    get forceCpuNodeNames() {
      isHeeded = true;
      return cpuNodes;
    },
  } as const;
  const locations = Object.fromEntries(onDevice.map((name) => [name, "gpu-buffer" as const]));
  const session = await start({
    executionProviders: [provider],
    graphOptimizationLevel: "basic",
    extra: { optimization: { disable_specified_optimizers: FAULTY_FUSIONS.join(";") } },
    preferredOutputLocation: Object.setPrototypeOf(locations, null),
  });
  if (isHeeded) return session;
  await session.release();
  throw new OnnxgradError("USAGE", `${RIGHT_BUILD}: this build ignores forceCpuNodeNames`);
}
