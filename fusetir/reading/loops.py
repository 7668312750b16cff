"""Notes the loops, blocks and conditions that enclose the statements of a nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import s_tir, tirx

from fusetir.ir.index import Axis, Index
from fusetir.ir.node import Substitution
from fusetir.ir.tir import dtype_of
from fusetir.ir.values import TRUE, FromIndex, Load, Value, conjuncts, loads_in
from fusetir.reading.distinctness import tells_apart
from fusetir.reading.expressions import ExpressionReader, Unreadable
from fusetir.reading.statements import bind_iterators, execute

_LONGEST_LOOP = 2**31 - 1


@dataclass
class Nest:
    """What encloses the innermost statements."""

    loops: dict[Axis, Index] = field(default_factory=dict)
    """Each axis, outermost first, with where its loop stops."""
    conditions: list[Value] = field(default_factory=list)
    """Outermost first. Each is evaluated only where those before it hold."""
    inits: dict[Load, Value] = field(default_factory=dict)
    restarts_with: Sequence[Axis] = ()
    """The axes whose every step runs the init again."""
    conditions_of_init: int | None = None
    """How many of the conditions enclose the init, if there is one."""

    def copy(self) -> Nest:
        return replace(self, loops=dict(self.loops), conditions=list(self.conditions))

    def enter(self, statement: Any, reader: ExpressionReader) -> Any:
        """Note each statement that only encloses another, and return the first that does more."""
        while True:
            if isinstance(statement, tirx.For):
                self._enter_loop(statement, reader)
                statement = statement.body
            elif isinstance(statement, s_tir.SBlockRealize):
                self._enter_block(statement, reader)
                allocations = map(tirx.AllocBuffer, statement.block.alloc_buffers[:])
                statement = tirx.stmt_seq(*allocations, statement.block.body)
            elif isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
                self.conditions += conjuncts(reader.value(statement.condition))
                statement = statement.then_case
            elif isinstance(statement, tirx.AttrStmt):
                statement = statement.body
            else:
                return statement

    def start_with(self, init: Any, axes: Sequence[Axis], reader: ExpressionReader) -> None:
        """Note that `init` runs once at each point of `axes`, before the other loops do."""
        writes = execute(init, reader)
        if self.inits or any(write.condition is not TRUE for write in writes.values()):
            raise Unreadable("does not run its init once for each element")
        self.inits = {target: write.value for target, write in writes.items()}
        self.restarts_with, self.conditions_of_init = axes, len(self.conditions)

    def is_ragged(self, axis: Axis) -> bool:
        return self.loops[axis] is not axis.extent

    def _enter_loop(self, loop: Any, reader: ExpressionReader) -> None:
        if loop.step is not None and reader.index(loop.step).constant != 1:
            raise Unreadable("has a loop with a step")
        stop = reader.index(loop.extent)
        if stop.free:
            axis = Axis.fresh(int(max(min(stop.bounds[1], _LONGEST_LOOP), 2)))
        else:
            axis = Axis.fresh(0 if stop.bounds[1] < 0 else stop)
            stop = axis.extent
        start = reader.index(loop.min)
        if any(loads_in([start, stop])) and not stop.free and stop.constant is None:
            raise Unreadable("takes a loop's length from memory")
        self.loops[axis] = stop
        reader.variables[loop.loop_var] = FromIndex(start + axis, dtype_of(loop.loop_var))

    def _enter_block(self, realize: Any, reader: ExpressionReader) -> None:
        block = realize.block
        if block.match_buffers:
            raise Unreadable("declares a buffer over part of another")
        self.conditions += conjuncts(reader.value(realize.predicate))
        positions = bind_iterators(realize, reader)
        if block.init is None:
            return
        from_first_step = [
            position - reader.index(iterator.dom.min)
            for iterator, position in zip(block.iter_vars[:], positions, strict=True)
            if iterator.iter_type == tirx.IterVar.CommReduce
        ]
        # TVM runs the init wherever all reducing iterators are at their start.
        counted = [axis for axis in self.loops if any(axis in i.free for i in from_first_step)]
        at_start = Substitution(dict.fromkeys(counted, Index.of(0)))
        if self.inits or any(at_start(position).constant != 0 for position in from_first_step):
            raise Unreadable("does not run its init first")
        if not tells_apart(from_first_step, counted):
            raise Unreadable("may run its init more than once")
        self.start_with(block.init, [axis for axis in self.loops if axis not in counted], reader)
