"""Which descriptions stand for a valid module, and which of those the pass must refuse."""

import itertools
from dataclasses import dataclass

from fusetir.compat.script import BINDS_GENERIC_FUNCTIONS
from fusetir.testing.programs.operators import movement
from fusetir.testing.programs.operators.callee import Callee
from fusetir.testing.programs.operators.control import Branch, Overwrite
from fusetir.testing.programs.operators.elementwise import Cast
from fusetir.testing.programs.program import MISFITS, MOST_ELEMENTS, Input, Node, Program
from fusetir.testing.programs.tensors import InvalidProgramError, require

EXCLUSIVE_STORAGES = {
    "scoped": "scope",
    "separated": "axis_separators",
    "padded_strides": "strides",
}
"""The storages that can share a tensor with no other, and the attribute that is at stake."""
UNSCHEDULABLE_BODIES = ("loops", "while")
MOST_ELEMENTS_IN_A_CONSTANT = 12
TRAITS_OF_ANY_MODULE = {"tuple_inputs", "odd_names", "few_processors"}


@dataclass(frozen=True)
class Conflict:
    """Why fusing a module must fail."""

    mentions: tuple[str, ...]
    """What the message must hold."""


def is_valid(program: Program) -> bool:
    try:
        _check_values(program)
        _check_updates(program)
        _check_conflicts(program)
    except InvalidProgramError:
        return False
    return True


def has_control(program: Program) -> bool:
    return any(isinstance(node.operator, Branch | Overwrite) for node in program.nodes)


def can_be_constant(x: Input) -> bool:
    its_type = x.type
    is_small = 0 < its_type.elements <= MOST_ELEMENTS_IN_A_CONSTANT and not its_type.symbols
    return (
        is_small
        and not its_type.is_scalar
        and its_type.dtype != "bfloat16"
        and not x.fill.startswith("masked")
    )


def conflict_in(program: Program) -> Conflict | None:
    clashes = _clashes(program)
    if clashes:
        return Conflict(("Inconsistent buffers", "group_", *clashes))
    if program.misfit:
        return Conflict(("formed", program.callees[0].kind))
    if "reject" in program.traits:
        return Conflict(tuple(_unschedulable(program)))
    return None


def _check_values(program: Program) -> None:
    require(program.nodes and program.outputs, "there must be something to compute")
    require(program.types.keys() >= set(program.outputs), "the outputs must be defined")
    require(all(x.type.elements <= MOST_ELEMENTS for x in program.inputs), "inputs must be small")
    require(all(x.form == "argument" or can_be_constant(x) for x in program.inputs), "constants")
    defined = {name for x in program.inputs for name in x.type.defined_symbols}
    require(all(x.type.symbols <= defined for x in program.inputs), "sizes must be defined")
    is_plain = program.is_grouped or set(program.traits) <= {*TRAITS_OF_ANY_MODULE, "tf32"}
    require(is_plain, "a trait of groups needs a group")
    require(not (program.is_grouped and has_control(program)), "a group must be pure dataflow")
    is_bound = "bound_group" in program.traits and "symbolic_size" in program.features()
    require(BINDS_GENERIC_FUNCTIONS or not is_bound, "TVM must accept the group's type")
    styles = {(callee.style.body, callee.style.storage) for callee in program.callees}
    views = {storage for body, storage in styles if body == "root_match_buffer"}
    require(views.isdisjoint(EXCLUSIVE_STORAGES), "a view must lie as its source does")
    aliases = {storage for body, storage in styles if body == "alias"}
    require(aliases <= {"plain"}, "an alias must lie as its source does")


def _check_updates(program: Program) -> None:
    """An update in place must not be seen through any other name."""
    constants = {x.name for x in program.inputs if x.form != "argument"}
    # TVM may make a Relax operator's result a view of its operand.
    operators = [node for node in program.nodes if not isinstance(node.operator, Callee)]
    viewed = {name for node in operators for name in _touched(program, node)}
    for position, node in enumerate(program.nodes):
        later = [name for other in program.nodes[position + 1 :] for name in other.operands]
        for name in node.overwritten:
            require(node.operands.count(name) == 1, "an updated tensor must be passed once")
            require(name not in {*later, *program.outputs, *constants}, "it must be dead")
            if isinstance(node.operator, Overwrite):
                _check_is_its_own(program, name)
            else:
                require(program.is_grouped, "FuseOps may move a call past an update")
                require(name not in viewed, "it must have no view")


def _check_is_its_own(program: Program, name: str) -> None:
    """It may have earlier readers, but TVM drops a move or a cast that changes nothing."""
    for node in program.nodes:
        is_a_move = type(node.operator).__module__ == movement.__name__
        if name in _touched(program, node) and (is_a_move or isinstance(node.operator, Cast)):
            result = program.results[node.name][0].type
            require(result != program.types[node.operands[0]], "it must be no other's alias")


def _check_conflicts(program: Program) -> None:
    """A conflict must be the only odd thing in its module, so that the outcome is beyond doubt."""
    clashes, is_rejected = _clashes(program), "reject" in program.traits
    storages = {callee.style.storage for callee in program.callees}
    require(clashes or "padded_strides" not in storages, "Relax has only compact tensors")
    require(program.is_grouped or storages <= {"plain"}, "FuseOps would decide what clashes")
    if not clashes and not is_rejected and not program.misfit:
        return
    require(len(program.callees) == len(program.nodes), "all calls must be to callees")
    require({node.place for node in program.nodes} == {"a"}, "there must be one group")
    require("dead_call" not in program.features(), "every call must count")
    require(
        set(program.traits) <= {"reject", "nested_results", "branch", *MISFITS}, "no other traits"
    )
    odd_bodies = {callee.style.body for callee in program.callees} - {"blocks"}
    require(odd_bodies <= set(UNSCHEDULABLE_BODIES), "no other faults")
    require(all(callee.kernel.stages for callee in program.callees), "no empty callees")
    require(len(storages) <= 2, "there must be two sides")
    require(len(_unschedulable(program)) == is_rejected, "one callee must be rejected, or none")
    require(len(clashes) + is_rejected + bool(program.misfit) == 1, "there must be one fault")
    if program.misfit:
        is_fixed = all(callee.style == Callee.style for callee in program.callees)
        require(is_fixed and "symbolic_size" not in program.features(), "sizes must be literal")


def _touched(program: Program, node: Node) -> set[str]:
    return {*node.operands, *program.names_defined_by(node)}


def _storage(node: Node) -> str:
    return node.operator.style.storage if isinstance(node.operator, Callee) else "plain"


def _clashes(program: Program) -> set[str]:
    """The attributes in which two calls of one group disagree about a tensor."""
    found = set()
    # Each use of an inline constant is a tensor of its own.
    inline = {x.name for x in program.inputs if x.form == "inline_constant"}
    for a, b in itertools.combinations(program.nodes, 2):
        storages = {_storage(a), _storage(b)}
        if len(storages) > 1 and a.place[:1] == b.place[:1] != "":
            names = (_touched(program, a) & _touched(program, b)) - inline
            shared = [program.types[name] for name in names]
            # The stride of a single row means nothing.
            fewest_rows = 2 if "padded_strides" in storages else 0
            if any(x.shape and x.sizes[0] >= fewest_rows for x in shared):
                found |= {EXCLUSIVE_STORAGES[s] for s in storages & EXCLUSIVE_STORAGES.keys()}
    return found


def _unschedulable(program: Program) -> list[str]:
    return [c.kind for c in program.callees if c.style.body in UNSCHEDULABLE_BODIES]
