"""A graph that grows by one call at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusetir.testing.programs.operators.base import Item, Operator, Value
from fusetir.testing.programs.operators.callee import Callee
from fusetir.testing.programs.program import (
    LONG_ROW,
    MOST_ELEMENTS,
    Input,
    Node,
    Program,
)
from fusetir.testing.programs.reference import AWKWARD_FILLS, FILLS
from fusetir.testing.programs.rules import (
    can_be_constant,
    is_valid,
)
from fusetir.testing.programs.tensors import (
    DTYPES,
    FLOATS,
    Extent,
    InvalidProgramError,
    Symbol,
    Tensor,
)

Weights = dict[type[Operator], int]
Draw = Callable[[int], int]
"""The source of all choices: a number from 0 up to and including its argument."""

USUAL_DTYPES = ("float32",) * 10 + ("float16",) * 3 + DTYPES
SMALL_EXTENTS = (2, 1, 3, 4, 5, 7, 8, 1, 2, 4, 6, 9)
MEDIUM_EXTENTS = (11, 12, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257)
"""On either side of a tile, a warp and a block."""
LARGE_EXTENTS = (511, 512, 1000, 1024, 1025, 4096, 4099, 8192, 16388, 32768, 32773, 70000)
"""On either side of a row that fits in registers, a sum that is split, and a grid's y and z."""
SCALES = (2**12,) * 7 + (2**13,) * 6 + (2**17,) * 6 + (MOST_ELEMENTS,)
"""The most elements in a graph's tensors. At the first scale all extents are small."""
SYMBOL_NAMES = "nm"
LONG_EXTENTS = (LONG_ROW, 70_001, 128_256)


class Choices:
    """Plain choices, each of which shrinks towards its first option."""

    def __init__(self, draw: Draw) -> None:
        self._draw = draw

    def integer(self, low: int, high: int) -> int:
        return low + self._draw(high - low)

    def choice(self, options: Sequence[Item]) -> Item:
        return options[self.integer(0, len(options) - 1)]

    def chance(self, percent: int) -> bool:
        return self.integer(0, 99) >= 100 - percent

    def weighted(self, weights: Weights) -> type[Operator]:
        return self.choice([kind for kind, weight in weights.items() for _ in range(weight)])


class Graph(Choices):
    """A graph as it grows. It is the `Chooser` of its operators."""

    def __init__(
        self,
        draw: Draw,
        operators: Weights,
        dtypes: Sequence[str] = USUAL_DTYPES,
        *,
        may_be_large: bool,
    ) -> None:
        super().__init__(draw)
        self.operators, self.dtypes = operators, dtypes
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        """What a new node may use."""
        self.most_elements = self.choice(SCALES) if may_be_large else SCALES[0]
        is_symbolic = self.chance(25 if may_be_large else 45)
        self.symbols = [self._symbol(name) for name in SYMBOL_NAMES] if is_symbolic else []

    def _symbol(self, name: str) -> Symbol:
        return Symbol(name, self._size(beside=32))

    def _size(self, beside: int) -> int:
        if self.chance(2):
            return 0
        if self.most_elements > SCALES[0] and self.chance(60):
            extents = MEDIUM_EXTENTS + LARGE_EXTENTS
            fitting = [n for n in extents if n * beside <= self.most_elements]
            if fitting:
                return self.choice(fitting)
        return self.choice([n for n in SMALL_EXTENTS if n * beside <= self.most_elements] or [1])

    def extent(self, beside: int) -> Extent:
        symbols = [n for n in self.symbols if n.value * beside <= self.most_elements]
        return self.choice(symbols) if symbols and self.chance(45) else self._size(beside)

    def operand(self, wanted: Tensor) -> Value:
        known = [value for value in self.values if value.type == wanted]
        if known and self.chance(65):
            return self.choice(known[::-1])
        return self._new_input(wanted)

    def _new_input(self, its_type: Tensor) -> Value:
        new = Input(f"x{len(self.inputs)}", its_type)
        if its_type.dtype in FLOATS:
            new = replace(new, fill=self._fill())
        if can_be_constant(new) and self.chance(12):
            new = replace(new, form=self.choice(["inline_constant", "bound_constant"]))
        self.inputs.append(new)
        return Value(new.name, its_type)

    def _fill(self) -> str:
        return self.choice(FILLS) if self.chance(25) else Input.fill

    def _new_first_operand(self, operator: type[Operator]) -> Value:
        dtype = self.choice(self.dtypes)
        rank = self.choice([r for r in (2, 1, 3, 4, 2, 3, 4, 0, 5) if r in operator.RANKS])
        its_type = Tensor((), dtype if dtype in operator.DTYPES else operator.DTYPES[0])
        for _ in range(rank):
            position, shape = self.integer(0, its_type.rank), its_type.shape
            extent = self.extent(its_type.elements)
            its_type = its_type.reshaped(*shape[:position], extent, *shape[position:])
        return self._new_input(its_type)

    def _operator_and_operand(self, operators: Weights) -> tuple[type[Operator], Value]:
        tensors = [value for value in self.values if not value.type.is_scalar]
        if tensors and not self.chance(5):
            x = self.choice(tensors[::-1]) if self.chance(25) else tensors[-1]
            fitting = {kind: n for kind, n in operators.items() if kind.accepts(x.type)}
            if fitting:
                return self.weighted(fitting), x
        operator = self.weighted(operators)
        return operator, self._new_first_operand(operator)

    def grow(self, place: str = "", operators: Weights | None = None) -> None:
        """Add a node, unless the one that is drawn would make the graph invalid."""
        known_inputs = len(self.inputs)
        kind, x = self._operator_and_operand(operators or self.operators)
        try:
            operator, operands = kind.draw(self, x)
            node = Node(f"v{len(self.nodes)}", operator, tuple(v.name for v in operands), place)
            results = node.results([operand.type for operand in operands])
        except InvalidProgramError:
            del self.inputs[known_inputs:]
            return
        if not is_valid(Program(tuple(self.inputs), (*self.nodes, node), (results[0].name,))):
            del self.inputs[known_inputs:]
            return
        self.nodes.append(node)
        self.values += [Value(x.name, x.type) for x in self.inputs[known_inputs:]] + results
        self.values = [value for value in self.values if value.name not in node.overwritten]

    def start_with(self, its_type: Tensor) -> None:
        self.values.append(self._new_input(its_type))

    def revisit(self, value: Value) -> None:
        """Make an earlier value the newest, so that the next node is likely to use it too."""
        self.values.sort(key=lambda other: other == value)

    def program(self) -> Program:
        """The graph with what nothing uses as its outputs, and now and then something else."""
        if not self.nodes:
            x = self._new_input(Tensor((2, 2), "float32"))
            self.nodes.append(Node("v0", Callee("affine"), (x.name,)))
            self.values.append(Value("v0", x.type))
        used = {name for node in self.nodes for name in node.operands}
        computed = [value.name for value in self.values if value.name.startswith("v")]
        outputs = [name for name in computed if name not in used or self.chance(10)]
        return Program(
            tuple(self.inputs), tuple(self.nodes), tuple(outputs), (), self.integer(0, 9)
        )

    def length(self, usual: int, most: int) -> int:
        """Mostly a few nodes: a fault needs few, and time grows with their number."""
        return self.integer(1, most if self.chance(8) else min(usual, most))


class AwkwardGraph(Graph):
    """Its inputs are awkward, and many are a few long rows."""

    def __init__(self, draw: Draw, operators: Weights, dtypes: Sequence[str]) -> None:
        super().__init__(draw, operators, dtypes, may_be_large=True)
        self._usual_fill = self.choice(AWKWARD_FILLS)

    def _fill(self) -> str:
        return self.choice(AWKWARD_FILLS + FILLS) if self.chance(20) else self._usual_fill

    def _new_first_operand(self, operator: type[Operator]) -> Value:
        dtype = self.choice([dtype for dtype in self.dtypes if dtype in operator.DTYPES])
        if self.inputs or 2 not in operator.RANKS or not self.chance(25):
            return super()._new_first_operand(operator)
        length: Extent = self.choice(LONG_EXTENTS)
        if self.chance(50):
            length = Symbol("length", int(length))
        shape = (self.integer(1, 2), length)
        return self._new_input(Tensor(shape[::-1] if self.chance(15) else shape, dtype))
