"""Drawing a description of each kind."""

from collections.abc import Sequence
from dataclasses import replace

from fusetir.compat.script import HAS_AXIS_SEPARATORS
from fusetir.testing.programs.growing import AwkwardGraph, Choices, Draw, Graph, Weights
from fusetir.testing.programs.operators import (
    control,
    delicate,
    elementwise,
    irregular,
    movement,
    norms,
    reductions,
    windows,
)
from fusetir.testing.programs.operators.attention import Attention
from fusetir.testing.programs.operators.callee import Callee
from fusetir.testing.programs.operators.quantised import Float8Linear, QuantisedLinear
from fusetir.testing.programs.prim_func import BODIES, SIZINGS, Style
from fusetir.testing.programs.program import MISFITS, TRAITS, Input, Node, Program
from fusetir.testing.programs.rules import (
    EXCLUSIVE_STORAGES,
    TRAITS_OF_ANY_MODULE,
    UNSCHEDULABLE_BODIES,
    conflict_in,
    is_valid,
)
from fusetir.testing.programs.tensors import (
    Tensor,
)

GRAPH_OPERATORS: Weights = {
    elementwise.Unary: 6,
    elementwise.Binary: 9,
    reductions.Reduce: 9,
    movement.Permute: 6,
    movement.Reshape: 3,
    windows.Matmul: 6,
    norms.Softmax: 3,
    norms.Norm: 3,
    elementwise.Cast: 2,
    movement.Concat: 2,
    reductions.ArgReduce: 2,
    windows.Conv: 3,
    windows.Pool: 2,
    Attention: 1,
    elementwise.Where: 1,
    elementwise.Fill: 1,
    movement.Split: 1,
    movement.Slice: 1,
    movement.Take: 2,
    movement.Pad: 1,
    movement.Flip: 1,
    norms.GroupNorm: 1,
    norms.BatchNorm: 1,
    windows.ConvTranspose: 1,
    windows.AdaptivePool: 1,
    reductions.CumSum: 1,
    irregular.ExclusiveSum: 1,
    irregular.Scatter: 1,
    Callee: 1,
}
LAYER_OPERATORS: Weights = {
    windows.Matmul: 4,
    windows.Projections: 2,
    Attention: 4,
    QuantisedLinear: 3,
    Float8Linear: 2,
    windows.Conv: 3,
    elementwise.Unary: 2,
    elementwise.Binary: 3,
    movement.Permute: 2,
    movement.Reshape: 1,
    movement.Split: 1,
    norms.Norm: 1,
    elementwise.Cast: 1,
}
"""Those of a network whose products are for the tensor cores."""
MIXED_OPERATORS: Weights = {
    Callee: 6,
    elementwise.Unary: 1,
    elementwise.Binary: 2,
    reductions.Reduce: 1,
    movement.Split: 1,
    elementwise.Cast: 1,
}
ONLY_CALLEES: Weights = {Callee: 1}
ROUNDING_OPERATORS: Weights = {
    delicate.Scale: 8,
    elementwise.Binary: 4,
    elementwise.Unary: 2,
    elementwise.Cast: 1,
    movement.Permute: 1,
    windows.Matmul: 1,
}
TELLING_OPERATORS: Weights = {
    norms.Softmax: 5,
    delicate.Peak: 5,
    delicate.Step: 3,
    reductions.Reduce: 3,
    reductions.LongestMean: 3,
    reductions.ArgReduce: 2,
    norms.Norm: 2,
    norms.GroupNorm: 2,
    delicate.Power: 1,
    Attention: 2,
    windows.Pool: 1,
    elementwise.Unary: 2,
    elementwise.Binary: 1,
}
"""Those in whose results a second rounding, a long row, a large mean or an infinity shows."""
READING_OPERATORS: Weights = {
    elementwise.Unary: 3,
    elementwise.Binary: 4,
    movement.Reshape: 3,
    elementwise.Fill: 1,
    movement.Permute: 1,
    reductions.Reduce: 1,
    windows.Matmul: 1,
}
CONTROL_OPERATORS: Weights = {control.Overwrite: 2, control.Branch: 1}

LAYER_DTYPES = ("float16", "float16", "bfloat16", "float32", "int8", "float16", "float32", "uint8")
AWKWARD_DTYPES = ("float32", "float16", "bfloat16") * 3 + ("float64",)

WRITTEN_TRAITS = [trait for trait in TRAITS if trait not in ("reject", "tf32", *MISFITS)]
HARMLESS_STORAGES = ("aligned", "offset", "compact_strides", "symbolic_strides")
CLASHING_STORAGES = [s for s in EXCLUSIVE_STORAGES if s != "separated" or HAS_AXIS_SEPARATORS]


def _if_valid(candidate: Program, otherwise: Program) -> Program:
    return candidate if is_valid(candidate) else otherwise


def _with_trait(program: Program, trait: str) -> Program:
    return _if_valid(replace(program, traits=tuple(sorted({*program.traits, trait}))), program)


def _restyled(program: Program, styles: dict[str, Style]) -> Program:
    """`program` with these styles for the callees of the named nodes."""
    nodes = tuple(
        replace(node, operator=replace(node.operator, style=styles[node.name]))
        if node.name in styles and isinstance(node.operator, Callee)
        else node
        for node in program.nodes
    )
    return replace(program, nodes=nodes)


def _in_one_style(program: Program, style: Style) -> Program:
    return _restyled(program, {node.name: style for node in program.nodes})


def _graph(draw: Draw, max_nodes: int) -> Program:
    """Relax operators, for FuseOps to group."""
    if is_layers := Choices(draw).chance(20):
        growing = Graph(draw, LAYER_OPERATORS, LAYER_DTYPES, may_be_large=True)
    else:
        growing = Graph(draw, GRAPH_OPERATORS, may_be_large=True)
    for _ in range(growing.length(6, max_nodes)):
        growing.grow()
    program = _with_plain_traits(growing)
    if is_layers and any(x.type.dtype == "float32" for x in program.inputs):
        program = _with_trait(program, "tf32")
    return _with_trait(program, "few_processors") if is_layers and growing.chance(40) else program


def _with_plain_traits(growing: Graph) -> Program:
    program = growing.program()
    for trait in sorted(TRAITS_OF_ANY_MODULE):
        program = _with_trait(program, trait) if growing.chance(6) else program
    return program


def _numbers(draw: Draw, max_nodes: int) -> Program:
    """A little arithmetic that rounds, and then an operator that tells how it was rounded."""
    growing = AwkwardGraph(draw, ROUNDING_OPERATORS, AWKWARD_DTYPES)
    rounding = growing.integer(0, min(2, max_nodes - 1))
    for _ in range(rounding):
        growing.grow()
    for _ in range(1 + (rounding + 1 < max_nodes and growing.chance(20))):
        growing.grow(operators=TELLING_OPERATORS)
    return growing.program()


def _effects(draw: Draw, max_nodes: int) -> Program:
    """Branches and updates, between calls that read the same tensors."""
    growing = Graph(draw, READING_OPERATORS, ("float32", "float32", "int32"), may_be_large=False)
    growing.start_with(
        Tensor((growing.extent(32), growing.extent(32)), growing.choice(growing.dtypes))
    )
    # A reader, a branch or an update of what it read, and then a user of both, once or twice.
    turn: list[Weights] = [READING_OPERATORS, CONTROL_OPERATORS, {elementwise.Binary: 1}]
    steps = [READING_OPERATORS] * growing.integer(0, 1) + turn * (1 + growing.chance(25))
    read = growing.values[-1]
    for operators in steps[: min(max_nodes, len(steps) - growing.chance(25))]:
        if operators is CONTROL_OPERATORS:
            growing.revisit(read)
        read = growing.values[-1]
        growing.grow(operators=operators)
    return _with_plain_traits(growing)


def _written_groups(draw: Draw, max_nodes: int) -> Program:
    """Primitive functions as FuseOps would never write them."""
    choose = Choices(draw)
    growing = Graph(
        draw, MIXED_OPERATORS if choose.chance(30) else ONLY_CALLEES, may_be_large=False
    )
    place = "a"
    for _ in range(growing.length(4, min(max_nodes, 10))):
        if choose.chance(20):
            place = choose.choice(["", "b", "aa", "a", "aab"])
        growing.grow(place)
    program = growing.program()
    if not program.is_grouped:
        program = replace(program, nodes=tuple(replace(n, place="a") for n in program.nodes))
    if len(program.outputs) > 1 and choose.chance(25):
        program = replace(program, outputs=program.outputs[1:])
    if choose.chance(30):
        program = replace(program, outputs=program.outputs[::-1])
    program = _styled(choose, program)
    for trait in sorted({choose.choice(WRITTEN_TRAITS) for _ in range(choose.integer(0, 4))}):
        program = _with_trait(program, trait)
    # With an update in place, this is how a kernel comes to write a tensor that it gets twice.
    if any(node.overwritten for node in program.nodes) and choose.chance(25):
        program = _with_trait(program, "parameter_per_use")
    return program


def _styled(choose: Choices, program: Program) -> Program:
    usual = Style(sizing=choose.choice(SIZINGS))
    if choose.chance(15):
        shared = [storage for storage in CLASHING_STORAGES if storage != "padded_strides"]
        usual = replace(usual, storage=choose.choice([*HARMLESS_STORAGES, *shared]))
    if choose.chance(8):
        usual = replace(usual, body=choose.choice(BODIES))
    styles = {}
    for node in program.nodes:
        style = usual
        if choose.chance(25):
            style = replace(style, body=choose.choice(BODIES))
        if choose.chance(15):
            style = replace(style, sizing=choose.choice(SIZINGS))
        if style.storage not in EXCLUSIVE_STORAGES and choose.chance(15):
            style = replace(style, storage=choose.choice(HARMLESS_STORAGES))
        styles[node.name] = style
    styled = _restyled(program, styles)
    return styled if is_valid(styled) and not conflict_in(styled) else program


def _conflict(draw: Draw, max_nodes: int) -> Program:
    """One group with one fault, which the pass must name."""
    growing = Graph(draw, ONLY_CALLEES, may_be_large=False)
    for _ in range(growing.integer(2, max(2, min(max_nodes, 3)))):
        growing.grow("a")
    fault = growing.choice([*CLASHING_STORAGES, *UNSCHEDULABLE_BODIES, *MISFITS])
    planted = _planted(growing, growing.program(), fault)
    if is_valid(planted) and conflict_in(planted):
        return _with_trait(planted, "branch") if growing.chance(10) else planted
    x = Input("x0", Tensor((2, 2), "float32"))
    chain = tuple(
        Node(name, Callee("affine"), (a,), "a") for name, a in [("v0", "x0"), ("v1", "v0")]
    )
    return _planted(growing, Program((x,), chain, ("v1",)), fault)


def _planted(choose: Choices, program: Program, fault: str) -> Program:
    if fault in MISFITS:
        return replace(program, traits=(fault,))
    odd = choose.choice(program.nodes).name
    if fault in UNSCHEDULABLE_BODIES:
        return replace(_restyled(program, {odd: Style(body=fault)}), traits=("reject",))
    if choose.chance(50):
        return _restyled(_in_one_style(program, Style(storage=fault)), {odd: Style()})
    return _restyled(program, {odd: Style(storage=fault)})


def draw_program(draw: Draw, kinds: Sequence[str], max_nodes: int) -> Program:
    makers = {
        "graph": _graph,
        "group": _written_groups,
        "conflict": _conflict,
        "numbers": _numbers,
        "effects": _effects,
    }
    return makers[Choices(draw).choice(kinds)](draw, max_nodes)
