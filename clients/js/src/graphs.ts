// The onnxruntime sessions of a folder's graphs. Each starts on its first use.

import type { InferenceSession } from "onnxruntime-common";
import { attempt, OnnxgradError } from "./errors.js";
import { explainedLoad, explainedRun } from "./failures.js";
import { type Folder, requireFile } from "./files.js";
import { contentsOf } from "./graph-contents.js";
import { isSame } from "./json.js";
import { type Input, type Manifest, readManifest } from "./manifest.js";
import type { State } from "./state.js";
import type { Runtime, Tensors } from "./tensors.js";
import { Turns } from "./turns.js";
import { outputsOnDevice, startOnWebGpu } from "./webgpu.js";

export type GraphFile = "train.onnx" | "eval.onnx" | "predict.onnx";

interface Loaded {
  session: InferenceSession;
  reshapes: string[];
}

const QUIET = { logSeverityLevel: 4 } as const; // errors are thrown, so they need no log
const UNKNOWN_SIZE = 2 ** 32 - 1; // as onnxruntime-web shows a size without a name

// onnxruntime-web cannot start or run two sessions at once, even those of two trainers.
const runtimeTurns = new Turns();

export class Graphs {
  readonly #loaded = new Map<GraphFile, Loaded>();
  #sharedWeights: Uint8Array | undefined;

  constructor(
    private readonly ort: Runtime,
    private readonly folder: Folder,
    private readonly manifest: Manifest,
    private readonly state: State,
    private readonly onWebGpu: boolean,
  ) {}

  /** For an export whose manifest does not describe them. */
  async inputsOf(file: GraphFile): Promise<Record<string, Input>> {
    const { session } = await this.#get(file);
    const inputs = session.inputMetadata.filter((input) => input.isTensor);
    const described = inputs.map(({ name, type, shape }) => {
      const sizes = shape.map((size) => (size === UNKNOWN_SIZE || size === "" ? "?" : size));
      // An unknown rank looks like a scalar.
      return [name, { dtype: type, shape: sizes.length ? sizes : null }];
    });
    return Object.fromEntries(described);
  }

  /** Gives the outputs that are tensors. onnxruntime's JavaScript cannot read the others. */
  run(file: GraphFile, feeds: Tensors): Promise<Tensors> {
    return attempt("RUNTIME", `run ${file}`, async () => {
      const { session, reshapes } = await this.#get(file);
      const names = session.outputMetadata.filter((y) => y.isTensor).map((y) => y.name);
      if (!names.length) throw new Error("it gives no tensor, so convert the model without ZipMap");
      try {
        const run = () => session.run(Object.fromEntries(feeds), names, QUIET);
        return new Map(Object.entries(await runtimeTurns.take(run)));
      } catch (cause) {
        if (this.onWebGpu) await this.#discard(file, session);
        throw explainedRun(cause, reshapes);
      }
    });
  }

  async release(): Promise<void> {
    for (const [file, { session }] of this.#loaded) {
      await attempt("RUNTIME", `release ${file}`, () => runtimeTurns.take(() => session.release()));
    }
    this.#loaded.clear();
    this.#sharedWeights = undefined;
  }

  /** After a failed run, a WebGPU session would hang, or read that run's inputs again. */
  async #discard(file: GraphFile, session: InferenceSession): Promise<void> {
    this.#loaded.delete(file);
    await this.state.moveToHost(); // its buffers may belong to the session
    await runtimeTurns.take(() => session.release());
  }

  async #get(file: GraphFile): Promise<Loaded> {
    const load = () => this.#load(file).catch((cause) => Promise.reject(explainedLoad(cause)));
    const loaded = this.#loaded.get(file) ?? (await attempt("RUNTIME", `load ${file}`, load));
    this.#loaded.set(file, loaded);
    return loaded;
  }

  async #load(file: GraphFile): Promise<Loaded> {
    const graph = await this.folder.read(file);
    const { dataFiles, reshapes } = contentsOf(graph, file);
    const create = await this.#creator(file, graph, dataFiles);
    const start = async (options: InferenceSession.SessionOptions) => {
      await this.#requireSameExport();
      return runtimeTurns.take(() => create({ ...QUIET, ...options }));
    };
    if (!this.onWebGpu) return { reshapes, session: await start({ executionProviders: ["cpu"] }) };

    const cpuNodes = this.manifest.webgpu_cpu_nodes?.[file];
    if (!cpuNodes) throw new OnnxgradError("FORMAT", `'webgpu_cpu_nodes' lacks ${file}`);
    const kept = file === "train.onnx" ? outputsOnDevice(this.manifest, this.state.tensors) : [];
    return { reshapes, session: await startOnWebGpu(start, cpuNodes, kept) };
  }

  /** After a new export, the graph that was just read may hold another model. */
  async #requireSameExport(): Promise<void> {
    if (isSame(await readManifest(this.folder), this.manifest)) return;
    this.#sharedWeights = undefined;
    throw new OnnxgradError("IO", "the folder has been replaced since it was opened");
  }

  async #creator(
    file: GraphFile,
    graph: Uint8Array,
    dataFiles: string[],
  ): Promise<(options: InferenceSession.SessionOptions) => Promise<InferenceSession>> {
    const [{ InferenceSession, env }, { pathOf }] = [this.ort, this.folder];
    // onnxruntime-node maps data files itself, which saves memory and has no limit of 2 GB.
    if (pathOf && dataFiles.length && env.versions.node && !env.versions.web) {
      for (const name of dataFiles) await requireFile(pathOf(name));
      return (options) => InferenceSession.create(pathOf(file), options);
    }
    const fetching = dataFiles.map(async (path) => ({ path, data: await this.#dataFile(path) }));
    const externalData = await Promise.all(fetching);
    return (options) => InferenceSession.create(graph, { ...options, externalData });
  }

  async #dataFile(name: string): Promise<Uint8Array> {
    if (name !== this.manifest.shared_weights) return this.folder.read(name);
    return (this.#sharedWeights ??= await this.folder.read(name));
  }
}
