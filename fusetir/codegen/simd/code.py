"""Builds the statements of a CPU kernel, in which all the lanes of a vector run in step.

A template writes what one lane does. A condition that differs between lanes becomes a mask, under
which loads and stores touch only the active lanes. Code under a mask runs only if some lane is
active, so whatever it computes for all lanes at once is safe.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm import ir, tirx

from fusetir.analysis.quantised import find_field
from fusetir.codegen import bfloat16
from fusetir.codegen.code import Assignment, Code
from fusetir.codegen.contraction import with_accumulation_fused
from fusetir.codegen.dialect import Dialect
from fusetir.codegen.simd.elementary import expanded, has_expansion
from fusetir.codegen.simd.frames import REGISTERS, Frame, registers
from fusetir.codegen.simd.lanes import Lane, invariants, lane_of, lane_picks, lane_stride, width_of
from fusetir.codegen.simd.memory import VectorAccess
from fusetir.codegen.simd.operations import (
    has_vector_form,
    in_any_lane,
    largest_lane,
    on_scalars,
    on_vectors,
    shuffled,
)
from fusetir.fusion.outline import sequence_of
from fusetir.ir.dtypes import bytes_of
from fusetir.ir.index import Axis, Index, unflatten, volume
from fusetir.ir.node import Node, Substitution, walk
from fusetir.ir.reductions import Reduction, unconditional
from fusetir.ir.safety import divides_integers, is_in_bounds
from fusetir.ir.tir import broadcast, cast, dtype_of, lanes_of
from fusetir.ir.values import (
    COMPARISONS,
    Choose,
    Const,
    Load,
    NonNegative,
    Op,
    Tensor,
    Value,
    apply,
    at_least,
    below,
    least,
)
from fusetir.rewrites.long_sums import with_long_sum_widened

_COMPARING = (*COMPARISONS, "min", "max")
_FOR_READING = 0, 3, 1
"""As LLVM's prefetch takes them: to be read, into every level, and as data."""
MOST_TASKS = 256
"""TVM's pool gives each thread an equal run of them."""


class SimdCode(Code):
    def __init__(
        self, device: Dialect, global_buffer: Callable[[Tensor], Any], *, is_threaded: bool
    ) -> None:
        super().__init__(device, global_buffer)
        self._is_threaded = is_threaded
        self._mask: Any | None = None
        self._frame = Frame()

    def finish(self) -> Any:
        return sequence_of(self._frame.around(self._statements) or [tirx.Evaluate(0)])

    @contextmanager
    def each(self, axes: Sequence[Axis]) -> Iterator[None]:
        """The outermost loop, over the points of `axes`. Threads take runs of them."""
        count = volume(axes)
        if not self._is_threaded or count.constant in (0, 1):
            with ExitStack() as stack:
                for axis in axes or [Axis.fresh(1)]:
                    stack.enter_context(self.loop(axis))
                yield
            return
        task = Axis.fresh(min(count.constant or MOST_TASKS, MOST_TASKS))
        first, end = ((task.index + n) * count // task.extent for n in (0, 1))
        # Most tasks of a small symbolic size have no work, and must not wait for scratch memory.
        with (
            self._loop(task, tirx.ForKind.PARALLEL),
            self._own_frame(),
            self.when(below(first, end)),
            self._own_frame(),
        ):
            step = Axis.fresh(count.ceil_div(task.extent.typical))
            with self.loop(step, end - first):
                self.locate(axes, self.named(first + step, count))
                yield

    def locate(self, axes: Sequence[Axis], position: Index) -> None:
        """Give the axes, for the rest of this scope, the values of the point at `position`."""
        for axis, index in unflatten(position, axes).items():
            self.known[axis] = self._in_register(
                cast(self.evaluate(index), self.index_type(axis.extent))
            )

    def named(self, index: Index, extent: Index) -> Index:
        """An index that is known to be below `extent` here, in a form that says so."""
        if index.constant is not None:
            return index
        axis = Axis.fresh(extent)
        self.known[axis] = self._in_register(cast(self.evaluate(index), self.index_type(extent)))
        return axis.index

    def vectors(self, lane: Lane, extent: Index, stop: Index | None = None) -> Iterator[Index]:
        """Positions up to `extent`, or to `stop`: for a loop of whole vectors, then for the rest.

        Whatever the caller writes while it holds the second is under a mask.
        """
        width, vector = lane.width, Axis.fresh(extent // lane.width)
        length = extent if stop is None else least(extent, stop)
        if (length // width).bounds[1] > 0:
            with self.loop(vector, length // width):
                yield vector.index * width + lane
        if length.constant is not None:
            if length.constant > 0 and (active := length.constant % width):
                with self._masked(below(lane.index, active)):
                    yield length - active + Lane.of(width, active)
        elif any(n.exact_div(width) is None for n in (extent, stop or extent)):
            with self.when(apply("and", at_least(length, 0), at_least(length % width, 1))):
                rest = self.named(length % width, Index.of(width))
                with self._masked(below(lane.index, rest)):
                    yield self.named(length // width, extent.ceil_div(width)) * width + lane

    def hoist(self, roots: Iterable[Node], inner: Iterable[Node]) -> None:
        """Evaluate now all that does not vary with `inner`. Their loops must not be empty."""
        for value in invariants(roots, inner):
            self.evaluate(value)

    @contextmanager
    def where(self, condition: Value) -> Iterator[None]:
        """As `when`, with no branch, for a condition that is known to hold in some lane."""
        with self._masked(condition):
            yield

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if lane_of(condition) is None:
            with super().when(condition):
                yield
            return
        with self._masked(condition):
            test = in_any_lane(self._mask)
            with self._scope() as body:
                yield
            if body:
                self.emit(tirx.IfThenElse(test, sequence_of(body), None))

    def assign(self, assignments: Iterable[Assignment]) -> None:
        """Evaluate all the values, then write them all."""
        self.known = self.known.new_child()
        pairs = map(with_accumulation_fused, assignments)
        stored = [(target, self._stored_in(target, value)) for target, value in pairs]
        for target, _ in stored:
            for atom in target.offset.children:
                self.evaluate(atom)
        for target, expr in stored:
            self._write(target, expr)
        self.known = self.known.parents

    def prefetch(self, element: Load) -> None:
        """Start fetching a line into the cache. That cannot fault, even outside the tensor."""
        place = tirx.op.address_of(tirx.BufferLoad(self._buffer(element), self._at(element)))
        self.emit(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", place, *_FOR_READING)))

    def transpose(self, targets: Sequence[Load], sources: Sequence[Load]) -> None:
        """Lane `j` of target `i` becomes lane `i` of source `j`."""
        rows, width = [self._bind(self._read(source)) for source in sources], len(sources)
        for distance in (1 << bit for bit in range(width.bit_length() - 1)):
            # Swap the two off-diagonal blocks within each square of twice this side.
            upper = [at - distance + width if at & distance else at for at in range(width)]
            lower = [at + width if at & distance else at + distance for at in range(width)]
            for top in (row for row in range(width) if not row & distance):
                pair = rows[top], rows[top + distance]
                rows[top], rows[top + distance] = (
                    self._in_register(shuffled(pair, picks)) for picks in (upper, lower)
                )
        for target, row in zip(targets, rows, strict=True):
            self._write(target, row)

    @contextmanager
    def _own_frame(self) -> Iterator[None]:
        """For the whole of the current scope."""
        outer, self._frame = self._frame, Frame()
        yield
        self._statements[:] = self._frame.around(self._statements)
        self._frame = outer

    def _translate(self, node: Node) -> Any:
        match node:
            case Lane():
                zero, one = (tirx.const(n, "int32") for n in (0, 1))
                return self._in_register(tirx.Ramp(zero, one, node.width))
            case NonNegative(index) if (width := width_of(index)) > 1:
                held = self._in_register(self.evaluate(index))
                zero = tirx.const(0, dtype_of(held).partition("x")[0])
                return tirx.GE(held, self._for_comparing(zero, width))
            case Op() if has_expansion(node):
                return self.evaluate(expanded(node))
            case Op("cast", (source,), "float16" | "bfloat16") if _fits_a_byte(source):
                # It needs no rounding.
                return self._in_register(cast(self.evaluate(source), "float32"))
        return super()._translate(node)

    def _quotient_early(self, quotient: Any) -> Any:
        """Where it stands: an outer scope may be outside the thread. LLVM hoists it."""
        return self._in_register(self._quotient(quotient))

    def _operate(self, op: Op) -> Any:
        width = width_of(op)
        operands = [self.evaluate(arg) for arg in op.args]
        if op.name != "select":
            operands = self._hidden_from_simplifier(op, operands)
        if not has_vector_form(op):
            return self._lane_by_lane(op, operands, width)
        widen = self._for_comparing if op.name.startswith(_COMPARING) else broadcast
        operands = [widen(operand, width) for operand in operands]
        if op.name in ("cast", "round") and op.dtype == "bfloat16":
            return self._in_register(bfloat16.from_bits(self._narrow(operands[0], op.dtype)))
        if divides_integers(op) and width > 1 and self._mask is not None:
            harmless = broadcast(tirx.const(1, op.dtype), width)
            operands[1] = self._in_register(tirx.Select(self._mask, operands[1], harmless))
        return self._in_register(on_vectors(op, operands))

    def _for_comparing(self, operand: Any, width: int) -> Any:
        """TVM's analysis of a binding fails on a comparison with a broadcast that it can see."""
        is_wide = lanes_of(operand) == width
        return operand if is_wide else self._in_register(broadcast(operand, width))

    def _lane_by_lane(self, op: Op, operands: Sequence[Any], width: int) -> Any:
        if width == 1:
            return self._in_register(on_scalars(op, operands))
        result = registers("result", op.dtype, Lane.of(width))
        with self._each_lane(operands, width) as (lane, scalars):
            held = self._narrow(on_scalars(op, scalars), result.tensor.stored_type)
            self._write(result.tensor[lane], held)
        return self._translate(result)

    @contextmanager
    def _each_lane(self, operands: Sequence[Any], width: int) -> Iterator[tuple[Axis, list[Any]]]:
        """A loop over the lanes, with the operands as they are in one of them."""
        lane, elements = Axis.fresh(width), {}
        for position, operand in enumerate(operands):
            if isinstance(operand, ir.StringImm) or lanes_of(operand) == 1:
                continue
            dtype = dtype_of(operand).partition("x")[0]
            spilled = registers("spilled", dtype, Lane.of(width))
            self._write(spilled, self._narrow(operand, spilled.tensor.stored_type), whole=True)
            elements[position] = spilled.tensor[lane]
        with self.loop(lane):
            pairs = enumerate(operands)
            yield lane, [self.evaluate(elements[p]) if p in elements else x for p, x in pairs]

    def _choose(self, choice: Choose) -> Any:
        condition, lane = choice.condition, lane_of(choice)
        if lane is None or lane_of(condition) is None:
            result = registers("chosen", choice.dtype, lane)
            self.evaluate(condition)
            for holds, value in (
                (condition, choice.then),
                (apply("not", condition), choice.otherwise),
            ):
                with self.when(holds):
                    self.assign([(result, value)])
            return self._translate(result)
        test = self.evaluate(condition)
        sides = (condition, choice.then), (apply("not", condition), choice.otherwise)
        then, otherwise = (broadcast(self._where(*side, lane), lane.width) for side in sides)
        return self._in_register(tirx.Select(test, then, otherwise))

    def _where(self, condition: Value, value: Value, lane: Lane) -> Any:
        """`value` in the lanes where `condition` holds, and anything in the others."""
        if isinstance(value, Const):
            return self.evaluate(value)
        if (
            isinstance(value, Load)
            and lane_stride(value) in (1, 2)
            and not value.offset.reads_memory
        ):
            # A masked load is safe even with no lane active, and quicker than the branch round it.
            with self._masked(condition):
                return self.evaluate(value)
        result = registers("chosen", value.dtype, lane)
        self._write(result, self._stored_in(result, Const(0, value.dtype)), whole=True)
        with self.when(condition):
            self.assign([(result, value)])
        return self._translate(result)

    def _reduce(self, reduction: Reduction) -> tuple[Load, ...]:
        """Each lane runs the whole of its own reduction."""
        for node in walk(reduction.terms, unconditional):
            if isinstance(node, Reduction) and node.free <= reduction.free:
                self.evaluate(node)
        wide, lane = with_long_sum_widened(reduction), lane_of(reduction)
        totals = [registers("total", init.dtype, lane) for init in wide.inits]
        self.assign(zip(totals, wide.inits, strict=True))
        axes = {axis: Axis.fresh(axis.extent) for axis in wide.axes}
        rename = Substitution(axes)
        with ExitStack() as stack:
            for axis, limit in zip(axes.values(), map(rename, wide.limits), strict=True):
                if lane_of(limit) is not None:
                    stack.enter_context(self.loop(axis, self._largest(limit)))
                    stack.enter_context(self.when(below(axis.index, limit)))
                else:
                    stack.enter_context(self.loop(axis, limit))
            steps = wide.combiner.combine(totals, [rename(term) for term in wide.terms])
            self.assign(zip(totals, steps, strict=True))
        if wide is reduction:
            return tuple(totals)
        result = registers("total", reduction.inits[0].dtype, lane)
        self.assign([(result, apply("cast", totals[0], dtype="float32"))])
        return (result,)

    def _largest(self, index: Index) -> Index:
        """Over the active lanes, and at least 0."""
        each, result = cast(self.evaluate(index), "int64"), Axis.fresh(2**63 - 1)
        if self._mask is not None:
            each = tirx.Select(self._mask, each, broadcast(tirx.const(0, "int64"), lanes_of(each)))
        self.known[result] = self._in_register(tirx.Max(largest_lane(each), tirx.const(0, "int64")))
        return result.index

    @contextmanager
    def _masked(self, condition: Value) -> Iterator[None]:
        outer, test = self._mask, self.evaluate(condition)
        if lanes_of(test) > 1:
            self._mask = test if outer is None else self._in_register(tirx.And(outer, test))
        # What is evaluated under the mask is right only in its lanes.
        self.known = self.known.new_child()
        yield
        self._mask, self.known = outer, self.known.parents

    def _stored_in(self, target: Load, value: Value) -> Any:
        held = self._stored(target.tensor.stored_type, value)
        return broadcast(held, max(width_of(target), width_of(value)))

    def _narrow(self, expr: Any, dtype: str) -> Any:
        held = super()._narrow(expr, dtype)
        return cast(held, "int8") if dtype == "bool" else held

    def _read(self, access: Load) -> Any:
        if (lane := lane_of(access.offset)) is None:
            return super()._read(access)
        mask = None if access.tensor.scope == REGISTERS else self._mask
        vector, stride = VectorAccess(self._buffer(access), lane.width, mask), lane_stride(access)
        if stride == 1 or (stride == 2 and mask is not None):
            start = self.evaluate(access.offset - lane.index * stride)
            return vector.load(start) if stride == 1 else vector.load_every_other(start)
        picks = lane_picks(access) if mask is None or is_in_bounds(access) else None
        if picks is None or len(set(picks)) == 1:
            return vector.gather(self._in_register(self.evaluate(access.offset)))
        first = Substitution({lane: Index.of(0)})(access.offset)
        return vector.load_picked(self.evaluate(first), picks)

    def _write(self, target: Load, held: Any, *, whole: bool = False) -> None:
        """Store what is in its form for memory already. With `whole`, whatever the mask."""
        buffer, mask = self._buffer(target), None if whole else self._mask
        lane = lane_of(target.offset)
        if lanes_of(held) == 1 and lane is None:
            self.emit(tirx.BufferStore(buffer, held, self._at(target)))
        elif lane is None or lane_stride(target) != 1:
            self._scatter(target, held, mask)
        else:
            held = broadcast(held, lane.width)
            if mask is not None and target.tensor.scope == REGISTERS:
                held, mask = tirx.Select(mask, held, self._read(target)), None
            start = self.evaluate(target.offset - lane)
            self.emit(VectorAccess(buffer, lane.width, mask).store(start, held))

    def _scatter(self, target: Load, held: Any, mask: Any | None) -> None:
        operands = [self.evaluate(target.offset), held, tirx.const(True) if mask is None else mask]
        width = max(map(lanes_of, operands))
        with self._each_lane(operands, width) as (_, (offset, element, is_active)):
            element = cast(element, str(self._buffer(target).dtype))
            store = tirx.BufferStore(self._buffer(target), element, [offset])
            self.emit(store if mask is None else tirx.IfThenElse(is_active, store, None))

    def _buffer(self, access: Load) -> Any:
        tensor = access.tensor.base
        return (
            self._global_buffer(tensor) if tensor.scope == "global" else self._frame.buffer(tensor)
        )

    def _in_register(self, expr: Any) -> Any:
        """As `Code` does, but with many values to a buffer, which TVM lowers much sooner."""
        if dtype_of(expr).startswith("boolx"):
            # StorageRewrite fails on a buffer of them.
            return self._bind(cast(self._in_register(cast(expr, "int8")), "bool"))
        buffer, at = self._frame.slot(dtype_of(expr))
        self.emit(tirx.BufferStore(buffer, expr, [at]))
        return self._bind(tirx.BufferLoad(buffer, [at]))


def _fits_a_byte(value: Value) -> bool:
    return bytes_of(value.dtype) == 1 or find_field(value) is not None
