"""Running a graph with the library's operators, and with onnxruntime's own as the oracle."""

from collections import Counter

import numpy as np

from onnxgrad.compile.cpu.library.passes import use_chains, use_products
from onnxgrad.convert.exporter import Interface, export
from onnxgrad.graph.builder import Builder
from onnxgrad.graph.types import Symbol, Type
from onnxgrad.graph.values import ancestors, with_nested
from onnxgrad.runtime.library import library_for
from onnxgrad.runtime.providers import Provider
from onnxgrad.runtime.session import Session


def sessions(build, *arrays, threads=2, free_rows=False):
    """The plain session, the native one, and the operators in that."""
    op, rows, library = Builder(), Symbol.fresh(), library_for(Provider())
    shapes = [x.shape for x in arrays]
    if free_rows:  # the first array's first size is then not known, nor any equal to it
        shapes = [tuple(rows if n == shapes[0][0] else n for n in shape) for shape in shapes]
    inputs = [op.placeholder(Type(x.dtype, shape)) for x, shape in zip(arrays, shapes, strict=True)]
    outputs = build(op, *inputs)
    interface = Interface(named("x", inputs), named("y", outputs))
    plain = Session(export(op, interface), threads=1)
    use_products(op, library, outputs, inputs, threads)
    use_chains(op, library, outputs, inputs, threads)
    operators = Counter(node.op_type for node in with_nested(ancestors(outputs, op.scope)))
    return plain, Session(export(op, interface), threads=threads, library=library), operators


def named(letter, values):
    return {f"{letter}{index}": x for index, x in enumerate(values)}


def compare(build, *arrays, tolerance=1e-5, **options):
    """Returns the operators that ran."""
    plain, native, operators = sessions(build, *arrays, **options)
    expected, found = (each.run(named("x", arrays)) for each in (plain, native))
    for name, y in expected.items():
        scale = np.abs(y[np.isfinite(y)]).max(initial=1)
        np.testing.assert_allclose(found[name], y, rtol=0, atol=tolerance * scale, strict=True)
    return operators
