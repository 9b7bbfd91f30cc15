import type { Tensor } from "onnxruntime-common";
import { type Batch, copyOf, feedsOf } from "./batches.js";
import { OnnxgradError, quoted } from "./errors.js";
import { absolutePath, folderAt, readFile, writeFile } from "./files.js";
import { type GraphFile, Graphs } from "./graphs.js";
import { isRecord } from "./json.js";
import { type Manifest, readManifest } from "./manifest.js";
import { State } from "./state.js";
import { type Runtime, scalarOf, type Tensors } from "./tensors.js";
import { Turns } from "./turns.js";
import { requireWebGpu } from "./webgpu.js";

export interface Options {
  /** With onnxruntime-web, "cpu" is WebAssembly. It is the default. */
  provider?: "cpu" | "webgpu";
}

export interface Figures {
  loss: number;
  /** The metrics of the export's objective, if it has any. */
  metrics: Record<string, number>;
}

export interface Evaluation extends Figures {
  outputs: Record<string, Tensor>;
}

/** Trains an exported folder. Calls take turns, and one that fails leaves the state as it was. */
export class Trainer {
  readonly #ort: Runtime;
  readonly #manifest: Manifest;
  readonly #state: State;
  readonly #graphs: Graphs;
  readonly #turns = new Turns();
  #closing: Promise<void> | undefined;

  private constructor(ort: Runtime, manifest: Manifest, state: State, graphs: Graphs) {
    this.#ort = ort;
    this.#manifest = manifest;
    this.#state = state;
    this.#graphs = graphs;
  }

  /**
   * @param ort The module `onnxruntime-node`, `onnxruntime-web` or `onnxruntime-web/webgpu`.
   * @param folder The URL of the exported folder, or under Node its path.
   */
  static async open(ort: Runtime, folder: string | URL, options: Options = {}): Promise<Trainer> {
    if (!ort?.InferenceSession) {
      throw new OnnxgradError("USAGE", "first give the module onnxruntime-web or onnxruntime-node");
    }
    const onWebGpu = providerIn(options) === "webgpu";
    const files = folderAt(folder);
    const manifest = await readManifest(files);
    if (onWebGpu) await requireWebGpu(ort, manifest);
    const state = new State(ort, manifest, await files.read("state.safetensors"));
    return new Trainer(ort, manifest, state, new Graphs(ort, files, manifest, state, onWebGpu));
  }

  /** The steps in the state, with those made before it was exported or restored. */
  get stepCount(): number {
    this.#requireOpen();
    return this.#state.stepCount;
  }

  /** The rate before a schedule scales it. */
  get learningRate(): number {
    this.#requireOpen();
    return this.#state.learningRate;
  }

  async setLearningRate(rate: number): Promise<void> {
    await this.#inTurn(() => (this.#state.learningRate = rate));
  }

  /** Makes one update, and gives the batch's loss from before it. */
  async step(batch: Batch): Promise<Figures> {
    const { batch: names, inputs, state, gradient_norm } = this.#manifest;
    const copy = copyOf(batch, names, []);
    return this.#inTurn(async () => {
      const results = await this.#run("train.onnx", copy, inputs, this.#state.tensors);
      try {
        const figures = this.#takeFigures(results);
        requireFinite("loss", figures.loss);
        if (gradient_norm)
          requireFinite("gradient's norm", scalarOf(outputOf(results, gradient_norm)));
        const next = Object.entries(state).map(([x, y]) => [x, outputOf(results, y)] as const);
        this.#state.advance(new Map(next));
        return figures;
      } catch (error) {
        for (const tensor of results.values()) tensor.dispose();
        throw error;
      }
    });
  }

  /** The loss and the model's outputs, with no update and no Dropout. */
  async evaluate(batch: Batch): Promise<Evaluation> {
    const { batch: names, inputs } = this.#manifest;
    const copy = copyOf(batch, names, []);
    return this.#inTurn(async () => {
      const results = await this.#run("eval.onnx", copy, inputs, this.#state.weights);
      return { ...this.#takeFigures(results), outputs: Object.fromEntries(results) };
    });
  }

  /** The model's outputs. It needs no target, and passes over one. */
  async predict(batch: Batch): Promise<Record<string, Tensor>> {
    const { batch: others, predict } = this.#manifest;
    if (!predict) {
      const advice = "export the model again, or use evaluate";
      throw new OnnxgradError("USAGE", `this export has no predict.onnx: ${advice}`);
    }
    const copy = copyOf(batch, Object.keys(predict.inputs), others);
    return this.#inTurn(async () =>
      Object.fromEntries(
        await this.#run("predict.onnx", copy, predict.inputs, this.#state.weights),
      ),
    );
  }

  /** The state as a safetensors file, for `restoreState` and `onnxgrad apply`. Node can write it. */
  async saveState(path?: string | URL): Promise<Uint8Array<ArrayBuffer>> {
    const target = path === undefined ? undefined : absolutePath(path);
    return this.#inTurn(async () => {
      const bytes = await this.#state.save();
      if (target) await writeFile(target, bytes);
      return bytes;
    });
  }

  /** Takes the bytes of a state file, or under Node its path. */
  async restoreState(source: Uint8Array | ArrayBuffer | string | URL): Promise<void> {
    if (typeof source === "string" || source instanceof URL) {
      const path = absolutePath(source);
      return this.#inTurn(async () => this.#state.restore(await readFile(path), path));
    }
    if (!(source instanceof Uint8Array || source instanceof ArrayBuffer)) {
      throw new OnnxgradError("USAGE", "give the state as a Uint8Array, an ArrayBuffer or a path");
    }
    const copy = new Uint8Array(source instanceof Uint8Array ? source : source.slice(0));
    return this.#inTurn(() => this.#state.restore(copy, "the state"));
  }

  /** Waits for the earlier calls, and frees the sessions and the state. */
  close(): Promise<void> {
    return (this.#closing ??= this.#turns.take(() => {
      this.#state.dispose();
      return this.#graphs.release();
    }));
  }

  #requireOpen(): void {
    if (this.#closing) throw new OnnxgradError("USAGE", "the trainer is closed");
  }

  #inTurn<T>(task: () => T | Promise<T>): Promise<T> {
    this.#requireOpen();
    return this.#turns.take(task);
  }

  async #run(
    file: GraphFile,
    batch: ReturnType<typeof copyOf>,
    inputs: Manifest["inputs"],
    state: Tensors,
  ): Promise<Tensors> {
    inputs ??= await this.#graphs.inputsOf(file);
    const { limits } = file === "predict.onnx" ? this.#manifest.predict! : this.#manifest;
    const feeds = feedsOf(this.#ort, batch, inputs, limits);
    return this.#graphs.run(file, new Map([...feeds, ...state]));
  }

  /** Removes the loss and the metrics from the results. */
  #takeFigures(results: Tensors): Figures {
    const { loss, metrics = {} } = this.#manifest;
    const read = (output: string) => scalarOf(outputOf(results, output));
    const figures = {
      loss: read(loss),
      metrics: Object.fromEntries(Object.entries(metrics).map(([name, y]) => [name, read(y)])),
    };
    for (const output of [loss, ...Object.values(metrics)]) results.delete(output);
    return figures;
  }
}

function providerIn(options: Options): string {
  if (!isRecord(options)) throw new OnnxgradError("USAGE", "the options must be an object");
  const { provider = "cpu", ...others } = options;
  if (Object.keys(others).length) {
    const unknown = quoted(Object.keys(others));
    throw new OnnxgradError("USAGE", `unknown option ${unknown}: the only one is 'provider'`);
  }
  if (provider !== "cpu" && provider !== "webgpu") {
    throw new OnnxgradError("USAGE", `the provider must be 'cpu' or 'webgpu', not '${provider}'`);
  }
  return provider;
}

function outputOf(results: Tensors, name: string): Tensor {
  const tensor = results.get(name);
  if (tensor) return tensor;
  throw new OnnxgradError(
    "FORMAT",
    `the graph lacks the output '${name}' that manifest.json names`,
  );
}

function requireFinite(what: string, value: number): void {
  if (!Number.isFinite(value)) {
    throw new OnnxgradError("NON_FINITE", `the ${what} is ${value}, so the step was not made`);
  }
}
