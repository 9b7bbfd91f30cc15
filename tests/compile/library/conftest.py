import ctypes

import pytest

from onnxgrad.runtime.library import library_for
from onnxgrad.runtime.providers import Provider


@pytest.fixture(autouse=True, scope="module", params=[512, 256, 128])
def vector_bits(request):
    """Each test runs with every kind of vector that this processor has."""
    if (library := library_for(Provider())) is None:
        pytest.skip("the operator library is not built")
    bits = ctypes.c_int.in_dll(ctypes.CDLL(library.path), "vector_bits")
    widest = bits.value
    if request.param > widest or request.param == 128 < widest:
        pytest.skip("not for this processor")
    bits.value = request.param
    yield request.param
    bits.value = widest


@pytest.fixture(scope="module")
def with_products(vector_bits):
    if vector_bits < 256:
        pytest.skip("Product is for x86-64 only")
