// Trains an exported folder with onnxruntime-web, in a browser or under node.

const TYPES = {
  F32: ["float32", Float32Array],
  F64: ["float64", Float64Array],
  I32: ["int32", Int32Array],
  I64: ["int64", BigInt64Array],
};

export function readSafetensors(ort, bytes) {
  const length = Number(new DataView(bytes.buffer, bytes.byteOffset).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(8, 8 + length)));
  delete header.__metadata__;
  const tensors = Object.entries(header).map(([name, { dtype, shape, data_offsets }]) => {
    const [type, Values] = TYPES[dtype];
    const copy = new Uint8Array(bytes.subarray(...data_offsets.map((at) => 8 + length + at)));
    return [name, new ort.Tensor(type, new Values(copy.buffer), shape)];
  });
  return Object.fromEntries(tensors);
}

export function writeSafetensors(tensors) {
  let end = 0;
  const entries = Object.entries(tensors).map(([name, { type, dims, data }]) => {
    const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
    return [name, { dtype, shape: dims, data_offsets: [end, (end += data.byteLength)] }];
  });
  const header = new TextEncoder().encode(JSON.stringify(Object.fromEntries(entries)));
  const length = new BigUint64Array([BigInt(header.length)]);
  return new Blob([length, header, ...Object.values(tensors).map((tensor) => tensor.data)]);
}

// `read` gives the bytes of a file in the exported folder.
export async function openTrainer(ort, read) {
  const manifest = JSON.parse(new TextDecoder().decode(await read("manifest.json")));
  const state = readSafetensors(ort, await read("state.safetensors"));
  const training = await ort.InferenceSession.create(await read("train.onnx"));
  const evaluation = await ort.InferenceSession.create(await read("eval.onnx"));
  return {
    state,
    async step(batch) {
      const results = await training.run({ ...batch, ...state });
      const loss = results[manifest.loss].data[0];
      if (!Number.isFinite(loss)) throw new Error(`the loss became ${loss}`);
      for (const [input, output] of Object.entries(manifest.state)) state[input] = results[output];
      return loss;
    },
    evaluate(batch) {
      const weights = manifest.weights.map((name) => [name, state[name]]);
      return evaluation.run({ ...batch, ...Object.fromEntries(weights) });
    },
  };
}

export function* batches(ort, data, size) {
  const rows = Object.values(data)[0].dims[0];
  for (let start = 0; start < rows; start += size) {
    const count = Math.min(size, rows - start);
    const parts = Object.entries(data).map(([name, { type, dims, data: values }]) => {
      const width = values.length / rows;
      const part = values.slice(start * width, (start + count) * width);
      return [name, new ort.Tensor(type, part, [count, ...dims.slice(1)])];
    });
    yield Object.fromEntries(parts);
  }
}
