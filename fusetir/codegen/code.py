"""Builds the statements of one kernel. Templates say what to do in terms of values; this is TIR."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm import ir, tirx

from fusetir.codegen import bfloat16, float8
from fusetir.codegen.accuracy import accurately, float64_literal
from fusetir.codegen.contraction import PRODUCTS, with_accumulation_fused, with_exact_product_fused
from fusetir.codegen.dialect import Dialect
from fusetir.codegen.expressions import Expressions
from fusetir.codegen.extrema import native_extremum
from fusetir.codegen.halves import join
from fusetir.codegen.operations import narrow, operate
from fusetir.codegen.pool import SharedPool
from fusetir.fusion.outline import sequence_of
from fusetir.ir.dtypes import is_float
from fusetir.ir.index import Axis, Index, Quotient, Size
from fusetir.ir.node import Node, Substitution, Variable, walk
from fusetir.ir.reductions import Reduced, Reduction, unconditional
from fusetir.ir.tir import cast, dtype_of
from fusetir.ir.values import DIVISIONS, FALSE, TRUE, Choose, Const, Load, Op, Tensor, Value

Assignment = tuple[Load, Value]

LONGEST_UNROLLED_REDUCTION = 64
LONGEST_PORTABLE_VECTOR = 4
"""Metal and WGSL have no vector of more elements."""


def type_in_memory(dtype: str, device: Dialect) -> str:
    """An integer stands in for a float that the device lacks."""
    if float8.is_emulated(dtype, device):
        return "int8"
    return "uint16" if bfloat16.is_emulated(dtype, device) else dtype


class Code(Expressions):
    """The body of a kernel, written from top to bottom."""

    def __init__(
        self,
        device: Dialect,
        global_buffer: Callable[[Tensor], Any],
        pool: SharedPool | None = None,
    ) -> None:
        """With a `pool`, all arrays that the block shares are parts of that."""
        super().__init__(device)
        self._pool = pool
        self.has_int64 = device.has_int64
        self._global_buffer = global_buffer
        self._allocated: dict[Tensor, Any] = {}
        self._statements: list[Any] = []
        self._enclosing: list[tuple[list[Any], ChainMap[Node, Any]]] = []

    def finish(self) -> Any:
        allocations = map(tirx.AllocBuffer, self._allocated.values())
        body = sequence_of([*allocations, *self._statements])
        return tirx.stmt_seq(*self._pool.declarations(body), body) if self._pool else body

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def array(
        self, name: str, dtype: str, length: int, *, scope: str = "local", widened: bool = True
    ) -> Tensor:
        """Registers, or memory that the block shares."""
        tensor = Tensor(name, (Index.of(length),), dtype, scope, widened)
        held = type_in_memory(tensor.stored_type, self.device)
        if self._pool and scope == "shared":
            self._pool.add(tensor, held)
        else:
            buffer = tirx.decl_buffer((length,), held, name, scope=scope, layout=None)
            self._allocated[tensor] = buffer
        return tensor

    def variable(self, axis: Axis, name: str) -> Any:
        self.known[axis] = ir.Var(name, self.index_type(axis.extent))
        return self.known[axis]

    def define(self, axis: Axis, position: Index) -> None:
        """`axis` stands for `position`, which is known to be within it."""
        self.known[axis] = self._in_register(cast(self.evaluate(position), "int32"))

    def clamped(self, index: Index, extent: Index) -> Index:
        """`index`, or the nearest valid one if it is not from 0 to `extent - 1`."""
        if index.is_within(extent):
            return index
        axis, dtype = Axis.fresh(extent), self.index_type(index, extent)
        valid = tirx.Min(*(cast(self.evaluate(side), dtype) for side in (index, extent - 1)))
        if not index.is_nonnegative:
            valid = tirx.Max(valid, tirx.IntImm(dtype, 0))
            valid = self._in_register(cast(valid, self.index_type(extent)))
        self.known[axis] = self._bind(valid)
        return axis.index

    @contextmanager
    def loop(self, axis: Axis, stop: Index | None = None) -> Iterator[None]:
        """A loop over `axis`, which ends early at `stop`."""
        with self._loop(axis, tirx.ForKind.SERIAL, stop):
            yield

    @contextmanager
    def unrolled(self, *axes: Axis) -> Iterator[None]:
        """Loops whose positions are known to the device's compiler, and so can pick registers."""
        with ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self._loop(axis, tirx.ForKind.UNROLLED))
            yield

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        test = self.evaluate(condition)
        with self._scope() as body:
            yield
        if body and condition is not FALSE:
            block = sequence_of(body)
            self.emit(block if condition is TRUE else tirx.IfThenElse(test, block, None))

    @contextmanager
    def alternative(self, condition: Value) -> Iterator[None]:
        """All that some blocks do, and the others nothing of. It may have barriers."""
        test = tirx.call_intrin("bool", "tirx.tvm_thread_invariant", self.evaluate(condition))
        self.overlay()
        with self._scope() as body:
            yield
        self.emit(tirx.IfThenElse(test, sequence_of(body), None))

    def overlay(self) -> None:
        """The block is done with its shared arrays, and later ones may take their place."""
        if self._pool:
            self._pool.start_again()

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def call(
        self, name: str, source: str, places: Sequence[Load] = (), values: Sequence[Value] = ()
    ) -> None:
        """Call the CUDA function NAME in `source`, with an array and an offset for each place."""
        arguments = [x for place in places for x in (self._buffer(place).data, *self._at(place))]
        arguments += map(self.evaluate, values)
        text = source.replace("NAME", name)
        self.emit(
            tirx.Evaluate(tirx.call_intrin("void", "tirx.cuda.func_call", name, *arguments, text))
        )

    def assign(self, assignments: Iterable[Assignment]) -> None:
        """Evaluate all the values, then write them all."""
        # What is evaluated here may read what is written here, so it is not remembered.
        self.known = self.known.new_child()
        stores = [
            tirx.BufferStore(
                self._buffer(target),
                self._stored(target.tensor.stored_type, value),
                self._at(target),
            )
            for target, value in map(with_accumulation_fused, assignments)
        ]
        self.known = self.known.parents
        self._statements += stores

    def copy_vector(self, target: Load, source: Load, lane: Axis, width: int) -> None:
        """`target = source` at every `lane`, in instructions that move `width` elements."""
        width = width if self.device.kind == "cuda" else min(width, LONGEST_PORTABLE_VECTOR)
        part, within = Axis.fresh(lane.extent // width), Axis.fresh(width)
        split = Substitution({lane: part.index * width + within})
        target, source = split(target), split(source)
        with self.unrolled(part):
            for access in target, source:
                for atom in access.offset.children:
                    if isinstance(atom, Size):
                        # Or TVM might compute `n * 8` on the host, and forget that it is aligned.
                        self.known[atom] = self._in_register(atom.var)
                    elif atom is not within:
                        self.evaluate(atom)
            with self._loop(within, tirx.ForKind.VECTORIZED):
                self.emit(
                    tirx.BufferStore(self._buffer(target), self._read(source), self._at(target))
                )

    def _translate(self, node: Node) -> Any:
        if not self.device.has_float8 and (converted := self._through_bytes(node)) is not None:
            return converted
        match node:
            case Load(tensor) if bfloat16.is_emulated(tensor.stored_type, self.device):
                return self._in_register(bfloat16.from_bits(self._read(node)))
            case Load(tensor):
                return self._bind(cast(self._read(node), tensor.working_type))
            case Const(value, "float64") if self.device.kind == "cuda":
                if (literal := float64_literal(value)) is not None:
                    return literal
            case Op("join", (low, high)):
                halves = (self._stored(half.dtype, half) for half in (low, high))
                return self._in_register(join(low.dtype, *halves))
            case Op():
                return self._operate(with_exact_product_fused(node))
            case Quotient():
                return self._quotient_early(node)
            case Choose():
                return self._choose(node)
            case Reduced(reduction, component):
                return self.evaluate(self.evaluate(reduction)[component])
            case Reduction():
                return self._reduce(node)
        return super()._translate(node)

    def _through_bytes(self, node: Node) -> Any | None:
        """The node, if it loads, makes or takes apart an 8-bit float."""
        match node:
            case Load(tensor) if tensor.stored_type in float8.FORMATS:
                byte = self._read(node)
            case Op("cast" | "round", (source,), dtype) if dtype in float8.FORMATS:
                wide = self._in_register(cast(self.evaluate(source), "float32"))
                byte = float8.to_bits(wide, dtype, saturates=True)
            case Op("tirx.reinterpret", (source,), dtype) if dtype in float8.FORMATS:
                byte = cast(self.evaluate(source), "int8")
            case Op("tirx.reinterpret", (source,), dtype) if source.dtype in float8.FORMATS:
                return self._in_register(cast(self._stored(source.dtype, source), dtype))
            case _:
                return None
        return self._in_register(float8.from_bits(self._in_register(byte), node.dtype))

    def _quotient_early(self, quotient: Quotient) -> Any:
        """Divide in the outermost scope that can, which is always safe for plain indices."""
        current = self._statements, self.known
        if all(isinstance(node, Index | Quotient | Axis | Size) for node in walk([quotient])):
            scopes = (s for s in self._enclosing if all(axis in s[1] for axis in quotient.free))
            self._statements, self.known = next(scopes, current)
        # Out of sight of TVM's simplifier, which takes seconds over nested divisions.
        result = self.known[quotient] = self._in_register(self._quotient(quotient))
        self._statements, self.known = current
        return result

    def _operate(self, op: Op) -> Any:
        operands = [self.evaluate(arg) for arg in op.args]
        if op.name != "select":
            operands = self._hidden_from_simplifier(op, operands)
        if op.name in ("cast", "round") and bfloat16.is_emulated(op.dtype, self.device):
            return self._in_register(bfloat16.from_bits(self._narrow(operands[0], op.dtype)))
        if self.device.has_nan_extrema and (native := native_extremum(op, operands)) is not None:
            return self._in_register(native)
        if self.device.kind == "cuda":
            careful = accurately(op, operands, self._in_register)
            if careful is not None:
                return self._in_register(careful)
        result = operate(op, operands)
        if op.dtype == "bool" and not op.reads_memory:
            return result
        return self._in_register(result)

    def _hidden_from_simplifier(self, op: Op, operands: list[Any]) -> list[Any]:
        """TVM folds `x * 0` and `x - x` to 0 even for NaN, and aborts on a division by 0."""
        for position, (arg, operand) in enumerate(zip(op.args, operands, strict=True)):
            repeats = position > 0 and arg is op.args[0] and op.name not in ("add", *PRODUCTS)
            scales = op.name in (*PRODUCTS, "tirx.pow") or op.name in DIVISIONS
            may_fold = arg.value == 0 if isinstance(arg, Const) else not arg.reads_memory
            # CUDA's reinterpretation takes an address, which a literal does not have.
            takes_bits = op.name == "tf32" and not arg.reads_memory
            if (repeats and is_float(arg.dtype)) or (scales and may_fold) or takes_bits:
                operands[position] = self._in_register(operand)
        return operands

    def _choose(self, choice: Choose) -> Any:
        test = self.evaluate(choice.condition)
        in_both = set(walk([choice.then], unconditional))
        for node in walk([choice.otherwise], unconditional):
            if node in in_both and not isinstance(node, Variable):
                self.evaluate(node)
        result = self.array("chosen", choice.dtype, 1)[0]
        cases = []
        for value in choice.then, choice.otherwise:
            with self._scope() as body:
                self.assign([(result, value)])
            cases.append(sequence_of(body))
        self.emit(tirx.IfThenElse(test, *cases))
        return self._translate(result)

    def _reduce(self, reduction: Reduction) -> tuple[Load, ...]:
        """Run the whole reduction in this thread, and return where its results are."""
        for node in walk(reduction.terms, unconditional):
            if isinstance(node, Reduction) and node.free <= reduction.free:
                self.evaluate(node)
        totals = tuple(self.array("total", init.dtype, 1)[0] for init in reduction.inits)
        self.assign(zip(totals, reduction.inits, strict=True))
        length = reduction.length.constant or math.inf
        is_short = not reduction.is_ragged and length <= LONGEST_UNROLLED_REDUCTION
        axes = {axis: Axis.fresh(axis.extent) for axis in reduction.axes}
        rename = Substitution(axes)
        with ExitStack() as stack:
            for axis, limit in zip(axes.values(), reduction.limits, strict=True):
                stack.enter_context(
                    self.unrolled(axis) if is_short else self.loop(axis, rename(limit))
                )
            steps = reduction.combiner.combine(totals, [rename(term) for term in reduction.terms])
            self.assign(zip(totals, steps, strict=True))
        return totals

    def _stored(self, dtype: str, value: Value) -> Any:
        if isinstance(value, Load) and value.tensor.stored_type == dtype:
            return self._bind(self._read(value))
        # Storing rounds anyway. But a cast to an 8-bit float also saturates, which a copy must not.
        rounds = (
            is_float(dtype) and dtype == value.dtype and not float8.is_emulated(dtype, self.device)
        )
        if rounds and isinstance(value, Op) and value.name in ("cast", "round"):
            value = value.args[0]
        return self._narrow(self.evaluate(value), dtype)

    def _narrow(self, expr: Any, dtype: str) -> Any:
        """`expr` as memory holds that type."""
        if float8.is_emulated(dtype, self.device):
            return float8.to_bits(self._in_register(expr), dtype, saturates=False)
        if bfloat16.is_emulated(dtype, self.device):
            return bfloat16.to_bits(cast(expr, "float32"), self.device)
        return narrow(expr, dtype)

    def _buffer(self, access: Load) -> Any:
        tensor = access.tensor.base
        if self._pool and tensor.scope == "shared":
            return self._pool.views[tensor]
        return self._global_buffer(tensor) if tensor.scope == "global" else self._allocated[tensor]

    def _at(self, access: Load) -> list[Any]:
        start = self._pool.starts.get(access.tensor.base, 0) if self._pool else 0
        return [self.evaluate(access.offset + start)]

    def _read(self, access: Load) -> Any:
        return tirx.BufferLoad(self._buffer(access), self._at(access))

    def _bind(self, expr: Any) -> Any:
        var = ir.Var("t", dtype_of(expr))
        self.emit(tirx.Bind(var, expr))
        return var

    def _in_register(self, expr: Any) -> Any:
        """A name for `expr` that TVM's simplifier cannot see through.

        It substitutes a plain binding into each use, and then reasons as if integers did not wrap
        and floats were exact. The device's compiler removes the store and the load.
        """
        if dtype_of(expr) == "int64" and self.device.kind != "cuda":
            # Pipelines for these targets narrow every index, and refuse a buffer of int64.
            return self._bind(expr)
        register = self.array("held", dtype_of(expr), 1)[0]
        self.emit(tirx.BufferStore(self._buffer(register), expr, self._at(register)))
        return self._bind(self._read(register))

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._enclosing.append((self._statements, self.known))
        self._statements, self.known = [], self.known.new_child()
        yield self._statements
        self._statements, self.known = self._enclosing.pop()

    @contextmanager
    def _loop(self, axis: Axis, kind: Any, stop: Index | None = None) -> Iterator[None]:
        dtype = self.index_type(axis.extent)
        extent = cast(self.evaluate(axis.extent), dtype)
        if stop is not None and not (stop - axis.extent).is_nonnegative:
            wide = self.index_type(axis.extent, stop)
            extent = cast(tirx.Min(cast(extent, wide), cast(self.evaluate(stop), wide)), dtype)
        with self._scope() as body:
            var = self.variable(axis, "i")
            yield
        # TVM would drop the arrays that only a loop of no turns uses, and then miss them.
        if body and not any(end is Index.of(0) for end in (axis.extent, stop)):
            self.emit(tirx.For(var, tirx.IntImm(dtype, 0), extent, kind, sequence_of(body)))
