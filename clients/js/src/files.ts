// Reading an exported folder from a disk or a server, and writing a file.

import { attempt, OnnxgradError } from "./errors.js";

export interface Folder {
  read(name: string): Promise<Uint8Array>;
  /** Only a folder on a disk has paths. */
  pathOf?(name: string): string;
}

// Not imported, so that bundlers for the browser find nothing of Node here.
const builtin = globalThis.process?.getBuiltinModule;

export function folderAt(place: string | URL): Folder {
  if (!(place instanceof URL) && (typeof place !== "string" || !place)) {
    throw new OnnxgradError("USAGE", "give the exported folder as a path or a URL");
  }
  if (builtin && !/^https?:\/\//i.test(String(place))) {
    const absolute = absolutePath(place);
    const pathOf = (name: string) => builtin("node:path").join(absolute, name);
    return { pathOf, read: (name) => readFile(pathOf(name)) };
  }
  try {
    const base = new URL(place, globalThis.document?.baseURI ?? globalThis.location?.href);
    return { read: (name) => download(base, name) };
  } catch (cause) {
    throw new OnnxgradError("USAGE", `'${place}' is not a URL`, { cause });
  }
}

function download(folder: URL, name: string): Promise<Uint8Array> {
  const url = new URL(folder); // keeps the query, which may hold a signature
  url.pathname = `${url.pathname.replace(/\/$/, "")}/${encodeURIComponent(name)}`;
  return attempt("IO", `fetch ${url.origin}${url.pathname}`, async () => {
    // Asks the server each time, or a cache could mix the files of two exports.
    const response = await fetch(url, { cache: "no-cache" });
    const { ok, status } = response;
    if (!ok) throw Object.assign(new Error(`HTTP ${status}`), { code: status });
    return new Uint8Array(await response.arrayBuffer());
  });
}

export function isMissing({ cause }: Error): boolean {
  const code = (cause as { code?: unknown } | undefined)?.code;
  return code === "ENOENT" || code === "ENOTDIR" || code === 404;
}

function node(): NonNullable<typeof builtin> {
  if (!builtin) throw new OnnxgradError("USAGE", "a path needs Node 20.16 or later: use bytes");
  return builtin;
}

export function absolutePath(path: string | URL): string {
  const load = node();
  if (typeof path !== "string" || !path) {
    if (path instanceof URL && path.protocol === "file:")
      return load("node:url").fileURLToPath(path);
    throw new OnnxgradError("USAGE", `'${path}' is neither a path nor a file: URL object`);
  }
  return load("node:path").resolve(path);
}

export function readFile(path: string): Promise<Uint8Array> {
  return attempt("IO", `read ${path}`, () => node()("node:fs/promises").readFile(path));
}

export function requireFile(path: string): Promise<void> {
  return attempt("IO", `read ${path}`, () => node()("node:fs/promises").access(path));
}

/** Writes aside and renames, so that a crash leaves the earlier file whole. */
export function writeFile(path: string, bytes: Uint8Array): Promise<void> {
  const [fs, paths] = [node()("node:fs/promises"), node()("node:path")];
  const aside = paths.join(paths.dirname(path), `.${crypto.randomUUID()}.part`);
  return attempt("IO", `write ${path}`, async () => {
    try {
      await fs.writeFile(aside, bytes, { flush: true });
      await fs.rename(aside, path);
    } finally {
      await fs.rm(aside, { force: true });
    }
  });
}
