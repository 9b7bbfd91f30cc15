"""The module that `to_torch` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import DataError, UsageError
from ...files.inference_mode import for_inference
from ...files.reader import PathLike
from ...files.writer import save
from ...graph.names import quoted
from ...graph.types import FLOATS, HALVES, DType, Type, dtype_of
from ...model.networks import Network
from ...runtime.feeds import conform
from .callable_models import CallableModel, Function, Settings
from .lone_networks import with_trained, without_values
from .passes import Call, as_array, as_tensor, torch, uncompiled

_Module: Any = torch.nn.Module


class Weights(_Module):  # type: ignore[misc]
    """The tensors whose names start alike. It computes nothing."""

    def _apply(self, change: Callable[[Any], Any], recurse: bool = True) -> Any:
        """`to`, `half`, `cuda` and the like all come here."""
        for x in [*self.parameters(), *self.buffers()][:1]:
            probe = change(torch.empty(0, dtype=x.dtype))
            if probe.device.type != "cpu":
                raise UsageError(
                    f"an ONNX module's tensors stay on the CPU, and cannot move to {probe.device}:"
                    " to compute on a GPU, pass `provider` to to_torch"
                )
            if probe.dtype != x.dtype:
                raise UsageError(
                    f"an ONNX module computes in its file's types, so its weights stay {x.dtype}"
                    f" and cannot become {probe.dtype}"
                )
        return super()._apply(change, recurse)


class OnnxModule(Weights):
    """An ONNX model whose weights are parameters, and whose running statistics are buffers."""

    def __init__(self, network: Network, outputs: list[str], settings: Settings) -> None:
        super().__init__()
        self._onnx = model = CallableModel(without_values(network), outputs, settings)
        self._places: dict[str, list[str]] = {}
        for name, place in _places(network.changing, reserved=dir(self)).items():
            owner, self._places[name] = self, place
            for part in place[:-1]:
                if not hasattr(owner, part):
                    owner.add_module(part, Weights())
                owner = getattr(owner, part)
            value = torch.from_numpy(np.array(network.model.stored[name].numpy(), model.dtype))
            if name in network.statistics:
                owner.register_buffer(place[-1], value)
            else:
                owner.register_parameter(place[-1], torch.nn.Parameter(value))
        self.train(model.switches.exported_on or not model.switches.present)
        if not (self.training and model.switches.obstacle):
            model.program(self._function(), None)  # so that a file that cannot run is reported now

    @uncompiled
    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if torch.jit.is_tracing():  # a trace would hold some results as constants
            raise UsageError("an ONNX module cannot be traced: write its file with save()")
        model, state = self._onnx, self._state()
        if stored := named.keys() & model.network.with_defaults.keys():
            raise DataError(
                f"the input {quoted(sorted(stored))} has a stored value, which a module keeps"
            )
        given = _by_name(list(model.inputs), inputs, named)
        arguments = [_conformed(name, given[name], of) for name, of in model.inputs.items()]
        arguments += [state[name] for name in model.network.weights]
        # The backward pass needs the statistics as they are now.
        arguments += [state[name].clone() for name in model.network.statistics]
        call = Call(model, self._function(), arguments)
        key = (
            torch.randint(2**32, (), device="cpu")
            if call.program.is_noisy
            else np.array(0, np.int64)
        )
        results, count = call([*arguments, key]), len(model.outputs)
        for name, value in zip(call.program.updates, results[count:], strict=True):
            state[name].copy_(value.detach())
        declared = {
            y.name: y.type.tensor_type.elem_type for y in model.network.model.proto.graph.output
        }
        outputs = tuple(
            _narrowed(y, dtype_of(declared.get(name, 0)))
            for name, y in zip(model.outputs, results, strict=False)
        )
        return outputs[0] if count == 1 else outputs

    def save(self, path: PathLike, inference: bool = False) -> None:
        """Write the file's own graph with the present values.

        With `inference`, its Dropout is off and its running statistics are in use.
        """
        values = {name: as_array(x) for name, x in self._state().items()}
        model = with_trained(self._onnx.network, values)
        save(for_inference(model) if inference else model, path)

    def extra_repr(self) -> str:
        return f"inputs={list(self._onnx.inputs)}, outputs={self._onnx.outputs}"

    def _function(self) -> Function:
        if not self._onnx.switches.present:
            return Function(training=False)
        if odd := [name for name, part in self.named_modules() if part.training != self.training]:
            raise UsageError(
                f"{quoted(odd[:1])} is in another mode than its ONNX module, which has one for all"
                " its nodes: call train() or eval() on the whole"
            )
        return Function(self.training)

    def _state(self) -> dict[str, Any]:
        """Looked up on each call, since a tensor may be replaced as well as changed."""
        state, dtype = {}, _torch_type(self._onnx.dtype)
        for name, place in self._places.items():
            x = state[name] = functools.reduce(getattr, place, self)
            shape = self._onnx.network.model.stored[name].shape
            if not torch.is_tensor(x) or (x.shape, x.dtype, x.is_cpu) != (shape, dtype, True):
                raise DataError(
                    f"'{name}' must stay a {dtype} tensor of shape {list(shape)} on the CPU"
                )
        return state


def _places(names: Sequence[str], reserved: Sequence[str]) -> dict[str, list[str]]:
    """The attributes that lead to each tensor. Those that are empty or taken get underscores."""
    leaves, branches, places = set[tuple[str, ...]](), set[tuple[str, ...]](), {}
    for name in names:
        parts, place = name.split("."), list[str]()
        for index, part in enumerate(parts, 1):
            is_last = index == len(parts)
            while (
                not part
                or part in reserved
                or (*place, part) in leaves
                or (is_last and (*place, part) in branches)
            ):
                part += "_"
            place.append(part)
            (leaves if is_last else branches).add(tuple(place))
        places[name] = place
    return places


def _by_name(names: list[str], inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    given, listed = dict(zip(names, inputs, strict=False)), quoted(names) or "none"
    if len(inputs) > len(names):
        raise DataError(f"{len(inputs)} inputs were given, but the model's are {listed}")
    if twice := [name for name in named if name in given]:
        raise DataError(f"{quoted(twice)} is given both in order and by keyword")
    if unknown := [name for name in named if name not in names]:
        raise DataError(f"the model has no input {quoted(unknown)}: its inputs are {listed}")
    given.update(named)
    if missing := [name for name in names if given.get(name) is None]:
        raise DataError(f"the input {quoted(missing)} is missing: the model's are {listed}")
    return given


def _conformed(name: str, x: Any, of: Type) -> Any:
    """Floats are converted by PyTorch, so that their gradients find the way back."""
    if not torch.is_tensor(x):
        return as_tensor(np.array(conform(name, x, of)))
    if not x.is_cpu or x.layout != torch.strided:
        raise DataError(
            f"'{name}' must be a dense tensor on the CPU: pass its .cpu() or .to_dense()"
        )
    if x.is_floating_point() and of.dtype in FLOATS:
        x = x.to(_torch_type(of.dtype))
    array = conform(name, own := as_array(x), of)
    return x if array.dtype == own.dtype else as_tensor(array)


def _narrowed(y: Any, declared: DType) -> Any:
    return y.to(_torch_type(declared)) if declared in HALVES else y


def _torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.name)
