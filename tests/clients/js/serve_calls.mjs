// node serve_calls.mjs PACKAGE
// node serve_calls.mjs BUILD CHROMIUM URL, where URL serves this checkout
// Answers each line of the standard input with a line.

import { createInterface } from "node:readline";
import * as onnxgrad from "../../../clients/js/dist/index.js";
import { installed, launch } from "./browser.mjs";
import { answerer } from "./calls.mjs";

const [runtime, chromium, checkout] = process.argv.slice(2);
const browser = chromium && (await launch(chromium));

async function inPage() {
  const page = await browser.newPage();
  await page.goto(`${checkout}/tests/clients/js/`);
  await page.evaluate(async (build) => {
    const files = ["./calls.mjs", `../../../clients/js/node_modules/onnxruntime-web/dist/${build}`];
    files.push("../../../clients/js/dist/index.js");
    const [{ answerer }, ort, onnxgrad] = await Promise.all(files.map((file) => import(file)));
    globalThis.answer = answerer(ort, onnxgrad);
  }, runtime);
  return (line) => page.evaluate((text) => globalThis.answer(text), line);
}

const answer = browser ? await inPage() : answerer(installed(runtime), onnxgrad);
for await (const line of createInterface({ input: process.stdin })) console.log(await answer(line));
await browser?.close();
