"""Assemble the page, an export of the digits model and the two packages as one static folder.

(cd ../../clients/js && npm ci --ignore-scripts && npm run build)
python prepare.py [FOLDER]
python -m http.server --bind 127.0.0.1 --directory dist
"""

import shutil
import sys
from importlib import resources
from pathlib import Path

import onnxgrad

HERE = Path(__file__).resolve().parent
PACKAGE = HERE.parent.parent / "clients" / "js"
RUNTIME = PACKAGE / "node_modules" / "onnxruntime-web" / "dist"
RUNTIME_FILES = ["ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"]


def prepare(site: Path) -> None:
    if not ((PACKAGE / "dist" / "index.js").exists() and RUNTIME.is_dir()):
        sys.exit(f"first run `npm ci --ignore-scripts && npm run build` in {PACKAGE}")
    parts = {
        site: (HERE / "page").iterdir(),
        site / "onnxgrad": (PACKAGE / "dist").glob("*.js"),
        site / "onnxruntime-web": (RUNTIME / name for name in RUNTIME_FILES),
    }
    for folder, files in parts.items():
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, folder)
    model = resources.files("onnxgrad_models") / "digits.onnx"
    onnxgrad.Trainer(model, "cross_entropy", onnxgrad.AdamW(3e-3)).export(site / "digits")


if __name__ == "__main__":
    site = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "dist"
    prepare(site)
    print(f"python -m http.server --bind 127.0.0.1 --directory {site}")
