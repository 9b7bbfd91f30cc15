"""A model's two passes as one node of PyTorch's autograd."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import NotDifferentiableError, UsageError
from .callable_models import CallableModel, Function, Program, Pullback

# Untyped, so that mypy says the same with PyTorch and without it.
torch: Any = importlib.import_module("torch")
_Node: Any = torch.autograd.Function


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile would otherwise trace onnxgrad itself."""
    wrapped: Callable[..., Any] = torch.compiler.disable(function)
    return wrapped


def as_array(x: Any) -> Any:
    if not torch.is_tensor(x):
        return x
    try:
        return np.asarray(x.numpy(force=True), order="C")
    except RuntimeError as error:
        raise UsageError(
            "an ONNX module needs tensors that hold numbers, so it cannot run under torch.func's"
            " transforms, batched gradients or torch.export: use torch.autograd"
        ) from error


def as_tensor(x: Any) -> Any:
    """Text stays as it is."""
    return torch.from_numpy(x) if isinstance(x, np.ndarray) and x.dtype != object else x


class _Saved(NamedTuple):
    """What a forward pass leaves for the backward pass."""

    call: Call
    values: list[Any]


_by_ticket: dict[int, _Saved] = {}


def _ticket_for(saved: _Saved) -> Any:
    """A placeholder tensor for autograd to save. `saved` stays alive for as long as it does.

    `torch.utils.checkpoint` repeats a call and pairs the saved tensors by position. The two calls
    may save different arrays, so each saves just this one tensor.
    """
    memory = np.empty(1)
    ticket = torch.from_numpy(memory)
    _by_ticket[ticket.data_ptr()] = saved
    weakref.finalize(memory, _by_ticket.pop, ticket.data_ptr())
    return ticket


class Call:
    """One call of a function, ready for the backward pass that is most likely to follow."""

    def __init__(self, model: CallableModel, function: Function, arguments: Sequence[Any]) -> None:
        self._model, self._function = model, function
        varying = (i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False))
        self._wrt = tuple(varying) if torch.is_grad_enabled() else ()
        self._seeded = model.last_seeded.get((function, self._wrt)) if self._wrt else ()
        if self._seeded is None:
            self._seeded = self._program_for(()).floats
        try:
            self.program = self._program_for(self._seeded)
        except NotDifferentiableError:  # it matters only if a gradient does come that way
            self._seeded = model.last_seeded[function, self._wrt] = ()
            self.program = self._program_for(())

    def _program_for(self, seeded: tuple[int, ...]) -> Program:
        return self._model.program(self._function, Pullback(seeded, self._wrt) if seeded else None)

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The function's results, and then the next values of any statistics."""
        results: Sequence[Any] = _Passes.apply(self, *arguments)
        return results

    def gradients(
        self, arguments: Sequence[Any], saved: _Saved | None, seeds: Sequence[Any]
    ) -> dict[int, Any]:
        """By argument. A seed is None where a result was not used."""
        # A seed of zeros would not do for those: it makes NaN of an infinite slope, and gives a
        # gradient to weights that an optimizer should skip.
        seeded = tuple(index for index in self.program.floats if seeds[index] is not None)
        if not seeded:
            return {}
        program = self.program if seeded == self._seeded else self._program_for(seeded)
        seeds = [seeds[index] for index in seeded]
        self._model.last_seeded[self._function, self._wrt] = seeded
        if not program.reached:
            return {}
        if saved and saved.call.program is not program:
            saved = None
        if program.halves.draws and (
            not saved or saved.call is not self or torch.is_grad_enabled()
        ):
            raise UsageError(
                f"the draws of '{program.halves.draws}' cannot be repeated, as create_graph=True,"
                " a checkpoint or a loss that leaves out an output would need"
            )
        if torch.is_grad_enabled():  # create_graph=True
            pullback = self._function.pulled_back(Pullback(seeded, self._wrt))
            found = Call(self._model, pullback, [*arguments, *seeds])([*arguments, *seeds])
            return dict(zip(program.reached, found, strict=True))
        arrays = [as_array(x) for x in arguments]
        values = saved.values if saved else program.run(arrays)[1]
        found = program.gradients(arrays, values, [as_array(seed) for seed in seeds])
        return dict(zip(program.reached, map(as_tensor, found), strict=True))


class _Passes(_Node):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: Call, *arguments: Any) -> tuple[Any, ...]:
        results, saved = call.program.run([as_array(x) for x in arguments])
        # Autograd frees what it is given, and notices if it is changed in place.
        tensors = (x if torch.is_tensor(x) else None for x in arguments)
        context.save_for_backward(_ticket_for(_Saved(call, saved)), *tensors)
        context.call, context.others = call, [None if torch.is_tensor(x) else x for x in arguments]
        context.set_materialize_grads(False)
        return tuple(map(as_tensor, results))

    @staticmethod
    @uncompiled
    def backward(context: Any, *seeds: Any) -> tuple[Any, ...]:
        ticket, *tensors = context.saved_tensors
        pairs = zip(tensors, context.others, strict=True)
        arguments = [other if x is None else x for x, other in pairs]
        found = context.call.gradients(arguments, _by_ticket.get(ticket.data_ptr()), seeds)
        return None, *(found.get(index) for index in range(len(arguments)))
