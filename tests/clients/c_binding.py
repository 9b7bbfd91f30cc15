"""The C library through ctypes, as any other language would bind it.

with CTrainer(load("libonnxgrad.so"), folder) as trainer:
    loss, metrics = trainer.step({"x": x, "target": target})
"""

import contextlib
import ctypes
import os
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_void_p

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

STATUSES = ("OK", "USAGE", "IO", "FORMAT", "STATE", "BATCH", "NON_FINITE", "RUNTIME")
OTHER, STRING = 0, 8


class CError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("bytes", c_int64),
        ("type", c_int32),
        ("rank", c_int32),
    )


HANDLE, NEW_HANDLE = c_void_p, POINTER(c_void_p)
WITH_STATUS = {
    "tensors_create": [NEW_HANDLE],
    "tensors_add": [HANDLE, c_char_p, c_int32, POINTER(c_int64), c_int32, c_void_p, c_int64],
    "tensors_get": [HANDLE, c_int32, POINTER(Tensor)],
    "tensors_find": [HANDLE, c_char_p, POINTER(Tensor)],
    "open": [c_char_p, c_int32, NEW_HANDLE],
    "inputs": [HANDLE, NEW_HANDLE],
    "predict_inputs": [HANDLE, NEW_HANDLE],
    "step": [HANDLE, HANDLE, POINTER(c_double), NEW_HANDLE],
    "evaluate": [HANDLE, HANDLE, POINTER(c_double), NEW_HANDLE],
    "predict": [HANDLE, HANDLE, NEW_HANDLE],
    "save_state": [HANDLE, c_char_p],
    "restore_state": [HANDLE, c_char_p],
    "get_learning_rate": [HANDLE, POINTER(c_double)],
    "set_learning_rate": [HANDLE, c_double],
    "get_step_count": [HANDLE, POINTER(c_int64)],
}
WITHOUT_STATUS = {
    "last_error": (c_char_p, []),
    "tensors_count": (c_int32, [HANDLE]),
    "tensors_free": (None, [HANDLE]),
    "close": (None, [HANDLE]),
}


def load(path):
    """The library, whose calls raise a CError in place of a status."""
    library = ctypes.CDLL(os.fspath(path))

    def check(status, *_):
        if status:
            raise CError(STATUSES[status], library.onnxgrad_last_error().decode())

    for name, arguments in WITH_STATUS.items():
        function = getattr(library, f"onnxgrad_{name}")
        function.restype, function.argtypes, function.errcheck = c_int32, arguments, check
    for name, signature in WITHOUT_STATUS.items():
        function = getattr(library, f"onnxgrad_{name}")
        function.restype, function.argtypes = signature
    return library


def add(library, handle, name, code, shape, data):
    sizes = (c_int64 * len(shape))(*shape)
    library.onnxgrad_tensors_add(handle, name.encode(), code, sizes, len(shape), data, len(data))


@contextlib.contextmanager
def listed(library, batch):
    """A dict of arrays, or pairs of a name and an array, as an onnxgrad_tensors."""
    handle = HANDLE()
    library.onnxgrad_tensors_create(byref(handle))
    try:
        for name, values in batch.items() if isinstance(batch, Mapping) else batch:
            array = np.asarray(values)
            if array.dtype.kind in "OU":
                code, data = STRING, b"".join(text.encode() + b"\0" for text in array.flat)
            else:
                code, data = np_dtype_to_tensor_dtype(array.dtype), array.tobytes()
            add(library, handle, name, code, array.shape, data)
        yield handle
    finally:
        library.onnxgrad_tensors_free(handle)


def _array_of(tensor):
    if tensor.type == OTHER:
        return None
    data, shape = ctypes.string_at(tensor.data, tensor.bytes), tensor.shape[: tensor.rank]
    if tensor.type == STRING:
        return np.array(data.decode().split("\0")[:-1], object).reshape(shape)
    return np.frombuffer(data, tensor_dtype_to_np_dtype(tensor.type)).reshape(shape)


def _description_of(tensor):
    dtype = "string" if tensor.type == STRING else tensor_dtype_to_np_dtype(tensor.type).name
    return dtype, None if tensor.rank < 0 else tensor.shape[: tensor.rank]


class CTrainer:
    def __init__(self, library, folder, threads=1):
        self.library, self.handle = library, HANDLE()
        library.onnxgrad_open(os.fsencode(folder), threads, byref(self.handle))

    def close(self):
        self.library.onnxgrad_close(self.handle)
        self.handle = HANDLE()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _results(self, function, *arguments, convert=_array_of):
        handle, tensor, results = HANDLE(), Tensor(), {}
        function(self.handle, *arguments, byref(handle))
        try:
            for index in range(self.library.onnxgrad_tensors_count(handle)):
                self.library.onnxgrad_tensors_get(handle, index, byref(tensor))
                results[tensor.name.decode()] = convert(tensor)
        finally:
            self.library.onnxgrad_tensors_free(handle)
        return results

    def _with_loss(self, function, batch):
        loss = c_double()
        with listed(self.library, batch) as given:
            results = self._results(function, given, byref(loss))
        return loss.value, results

    def step(self, batch):
        """The loss, and a dict of metrics."""
        return self._with_loss(self.library.onnxgrad_step, batch)

    def evaluate(self, batch):
        """The loss, and a dict of metrics and outputs."""
        return self._with_loss(self.library.onnxgrad_evaluate, batch)

    def predict(self, batch):
        with listed(self.library, batch) as given:
            return self._results(self.library.onnxgrad_predict, given)

    def inputs(self):
        return self._results(self.library.onnxgrad_inputs, convert=_description_of)

    def predict_inputs(self):
        return self._results(self.library.onnxgrad_predict_inputs, convert=_description_of)

    def save_state(self, path):
        self.library.onnxgrad_save_state(self.handle, os.fsencode(path))

    def restore_state(self, path):
        self.library.onnxgrad_restore_state(self.handle, os.fsencode(path))

    @property
    def learning_rate(self):
        self.library.onnxgrad_get_learning_rate(self.handle, byref(rate := c_double()))
        return rate.value

    @learning_rate.setter
    def learning_rate(self, rate):
        self.library.onnxgrad_set_learning_rate(self.handle, rate)

    @property
    def step_count(self):
        self.library.onnxgrad_get_step_count(self.handle, byref(count := c_int64()))
        return count.value
