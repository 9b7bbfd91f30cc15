"""Writing terms as a Chain's program. c/chain.h describes the instructions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....graph.builder import Builder
from ....graph.values import Tensor
from .formulas import Term

MOST_TENSORS, MOST_REGISTERS = 32, 64
_STEP_LENGTH = 6


def codes_in(program: Sequence[int]) -> Sequence[int]:
    return program[::_STEP_LENGTH]


class Result(NamedTuple):
    """An output: these terms side by side, or the sum of the one term's rows."""

    terms: Sequence[Term]
    sums_columns: bool = False


class Program:
    """Results are stored last, since an update writes them over its inputs."""

    def __init__(self, op: Builder, instructions: Sequence[str], results: Sequence[Result]) -> None:
        self._op, self._instructions = op, instructions
        self.code: list[int] = []
        self._inputs: dict[tuple[Tensor, int], int] = {}
        self._loaded: dict[object, int] = {}
        self._registers: dict[Term, int] = {}
        self._free: list[int] = []
        self._used = 0
        stored = [term for result in results for term in result.terms]
        self._reads = Counter([*stored, *(x for term in _reached(stored) for x in term.operands)])
        for term in stored:
            self._register_of(term)
        for output, (terms, sums_columns) in enumerate(results):
            for part, term in enumerate(terms):
                store = "StoreColumnSums" if sums_columns else "Store"
                self._write(store, term, self._register_of(term), output, part, len(terms))
        self.inputs = [x for x, _ in self._inputs]
        self.fits = (
            self._used <= MOST_REGISTERS and max(len(self.inputs), len(results)) <= MOST_TENSORS
        )

    def _write(self, instruction: str, term: Term, target: int, *operands: int) -> None:
        padded = [*operands, operands[0], operands[0]][:3]
        self.code += [self._instructions.index(instruction), int(term.is_narrow), target, *padded]

    def _register_of(self, term: Term) -> int:
        if term.instruction == "Load":
            return self._load(term)
        if term not in self._registers:
            operands = [self._register_of(x) for x in term.operands]
            # Widen would write over numbers that it has not read yet, so no operand's is taken.
            target = self._registers[term] = (
                self._free.pop() if self._free else self._new_register()
            )
            self._write(term.instruction, term, target, *operands)
            for x in term.operands:
                self._release(x)
        return self._registers[term]

    def _load(self, term: Term) -> int:
        """A load keeps its register, so that a constant is written there only once."""
        x = (
            term.source
            if isinstance(term.source, Tensor)
            else self._op.constant(float(term.source))
        )
        key = x, term.part, term.parts, term.is_narrow
        if key not in self._loaded:
            index = self._inputs.setdefault((x, term.parts), len(self._inputs))
            self._loaded[key] = self._new_register()
            self._write("Load", term, self._loaded[key], index, term.part, term.parts)
        return self._loaded[key]

    def _new_register(self) -> int:
        self._used += 1
        return self._used - 1

    def _release(self, term: Term) -> None:
        self._reads[term] -= 1
        if not self._reads[term] and term in self._registers:
            self._free.append(self._registers[term])


def _reached(terms: Iterable[Term]) -> set[Term]:
    found, pending = set[Term](), list(terms)
    while pending:
        if (term := pending.pop()) not in found:
            found.add(term)
            pending += term.operands
    return found
