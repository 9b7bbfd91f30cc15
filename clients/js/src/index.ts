export { type ErrorCode, OnnxgradError } from "./errors.js";
export type { Batch } from "./batches.js";
export { type Evaluation, type Figures, type Options, Trainer } from "./trainer.js";
