// Makes the calls that js_client.py sends as JSON, under Node or in a page.

const ARRAYS = { Float32Array, Float64Array, BigInt64Array, Int32Array, Uint16Array, Uint8Array };
const READ = ["stepCount", "learningRate"];

const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

function toBase64({ buffer, byteOffset, byteLength }) {
  const bytes = new Uint8Array(buffer, byteOffset, byteLength);
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

function revive(_, value) {
  if (value?.$array) return new ARRAYS[value.$array](fromBase64(value.base64).buffer);
  return value?.$url ? new URL(value.$url) : value;
}

function flatten(_, value) {
  if (ArrayBuffer.isView(value)) return { $bytes: toBase64(value) };
  return value?.dims && value.location
    ? { $type: value.type, dims: value.dims, data: value.data }
    : value;
}

function spoil(value) {
  if (ArrayBuffer.isView(value)) new Uint8Array(value.buffer).fill(255);
  else if (value && typeof value === "object") Object.values(value).forEach(spoil);
}

export function answerer(ort, { OnnxgradError, Trainer }) {
  const trainers = [];
  let onDevice = new Set();

  // Notes the tensors that runs leave on the device, to tell later which are still there.
  const watched = {
    ...ort,
    InferenceSession: {
      async create(...settings) {
        const session = await ort.InferenceSession.create(...settings);
        const run = session.run.bind(session);
        session.run = async (...given) => {
          const results = await run(...given);
          onDevice = new Set([...onDevice, ...Object.values(results)].filter(isOnDevice));
          return results;
        };
        return session;
      },
    },
  };
  const isOnDevice = (tensor) => tensor.location === "gpu-buffer";

  async function make({ trainer, name, given }) {
    if (name === "open") return trainers.push(await Trainer.open(watched, ...given)) - 1;
    if (name === "tensorsOnDevice") return [...onDevice].filter(isOnDevice).length;
    if (READ.includes(name)) return trainers[trainer][name];
    const result = trainers[trainer][name](...given);
    // A caller may fill its arrays again as soon as the call has returned its promise.
    spoil(given);
    return result;
  }

  // The calls of one line overlap.
  return async (line) => {
    const outcomes = JSON.parse(line, revive).map((call) =>
      make(call).then(
        (value = null) => ({ value }),
        (error) => ({
          code: error instanceof OnnxgradError ? error.code : "",
          message: error.message,
        }),
      ),
    );
    return JSON.stringify(await Promise.all(outcomes), flatten);
  };
}
