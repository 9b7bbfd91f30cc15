// Headless Chromium, and the packages that are installed for clients/js.

import { createRequire } from "node:module";

export const installed = createRequire(
  new URL("../../../clients/js/package.json", import.meta.url),
);

// WebGPU on the software adapter, so no GPU is needed.
const WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

export function launch(executablePath) {
  return installed("playwright-core").chromium.launch({
    executablePath,
    args: ["--disable-quic", ...WEBGPU],
  });
}
