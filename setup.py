"""Builds the optional operator library. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

# The last two let loops be vectorized. Unlike -ffast-math, they change no result.
FLAGS = (
    "-std=gnu11 -O3 -g0 -fvisibility=hidden -ffp-contract=fast -fno-math-errno -fno-trapping-math"
)

library = Extension(
    "onnxgrad.runtime._operators",
    sorted(glob("onnxgrad/compile/cpu/library/c/*.c")),
    depends=sorted(glob("onnxgrad/compile/cpu/library/c/*.h")),
    extra_compile_args=[*FLAGS.split(), "-fno-wrapv"],
    optional=True,  # without a compiler, the trainer uses onnxruntime's own operators
)
setup(ext_modules=[library])
