"""The npm package, called from Python: under Node, or in headless Chromium."""

import base64
import contextlib
import functools
import http.server
import json
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).resolve().parent.parent.parent
PACKAGE = CHECKOUT / "clients" / "js"
SCRIPTS = Path(__file__).resolve().parent / "js"
CHROMIUM = shutil.which("chromium")

UNDER_NODE = {"node": "onnxruntime-node", "wasm": "onnxruntime-web"}
IN_CHROMIUM = {
    "chromium": "ort.wasm.bundle.min.mjs",
    "webgpu": "ort.webgpu.bundle.min.mjs",
    "default build": "ort.bundle.min.mjs",
}
_ARRAYS = {
    "float16": "Uint16Array",
    "float32": "Float32Array",
    "float64": "Float64Array",
    "int32": "Int32Array",
    "int64": "BigInt64Array",
    "bool": "Uint8Array",
}

needs_package = pytest.mark.skipif(
    not (shutil.which("node") and (PACKAGE / "node_modules").is_dir())
    or not (PACKAGE / "dist").is_dir(),
    reason="needs node, and the npm package built by `make web`",
)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")


class JsError(Exception):
    """Its text starts with the code."""


class Site(http.server.ThreadingHTTPServer):
    """Serves the folders that are added to it, and notes what is asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folders, self.requests = [], {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def url_of(self, folder):
        self.folders.append(Path(folder))
        self.requests[Path(folder)] = []
        return f"http://127.0.0.1:{self.server_port}/{len(self.folders) - 1}"

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Handler(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        number, _, rest = path[1:].partition("/")
        folder = self.server.folders[int(number) if number.isdigit() else 0]
        self.directory = str(folder)
        self.server.requests[folder].append(rest)
        return super().translate_path(f"/{rest}")

    def log_message(self, *_):
        pass


def _flatten(value):
    if isinstance(value, bytes):
        return {"$array": "Uint8Array", "base64": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return str(value)
    if value.dtype.kind in "UO":
        return {"dims": value.shape, "data": value.ravel().tolist()}
    return {
        "dims": value.shape,
        "data": _flatten(value.tobytes()) | {"$array": _ARRAYS[value.dtype.name]},
    }


def _revive(value):
    if "$bytes" in value:
        return base64.b64decode(value["$bytes"])
    if "$type" not in value:
        return value
    kind, data = value["$type"], value["data"]
    array = np.array(data) if kind == "string" else np.frombuffer(data, kind)
    return array.reshape(value["dims"])


class Client:
    def __init__(self, runtime, process, site):
        self.runtime, self.site, self._process = runtime, site, process

    def open(self, folder, options=None):
        if isinstance(folder, Path) and self.runtime in IN_CHROMIUM:
            folder = self.site.url_of(folder)
        if options is None:
            options = {"provider": "webgpu"} if self.runtime == "webgpu" else {}
        return JsTrainer(self, self.call(None, "open", folder, options))

    def call(self, trainer, name, *given):
        (outcome,) = self.overlap((trainer, name, *given))
        if isinstance(outcome, JsError):
            raise outcome
        return outcome

    def overlap(self, *calls):
        """Starts all the calls before it waits for any. Gives each one's result or error."""
        sent = [{"trainer": t and t.number, "name": n, "given": given} for t, n, *given in calls]
        print(json.dumps(sent, default=_flatten), file=self._process.stdin, flush=True)
        outcomes = json.loads(self._process.stdout.readline(), object_hook=_revive)
        return [
            o["value"] if "value" in o else JsError(f"{o['code']}: {o['message']}")
            for o in outcomes
        ]


class JsTrainer:
    """Has the calls of the package's Trainer. Its properties are called too."""

    def __init__(self, client, number):
        self.client, self.number = client, number

    def __getattr__(self, name):
        return functools.partial(self.client.call, self, name)


@contextlib.contextmanager
def started(runtime):
    with Site() as site:
        if runtime in UNDER_NODE:
            arguments = [UNDER_NODE[runtime]]
        else:
            arguments = [IN_CHROMIUM[runtime], CHROMIUM, site.url_of(CHECKOUT)]
        command = ["node", SCRIPTS / "serve_calls.mjs", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        with subprocess.Popen(command, **pipes) as process:
            yield Client(runtime, process, site)
