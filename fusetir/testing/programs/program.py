"""The description of a module: its inputs, its calls, and how they are grouped and spelled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusetir.testing.programs.operators.base import Operator, Value
from fusetir.testing.programs.operators.callee import Callee
from fusetir.testing.programs.tensors import Tensor, require

MOST_ELEMENTS = 2**20
"""In one tensor: enough to fill a small GPU, where the templates take their largest tiles."""
LONG_ROW = 65_520
"""The least count that is infinite in float16."""

MISFITS = ("misfit_dtype", "misfit_shape", "misfit_arity")
TRAITS = {
    "tuple_inputs": "main takes its tensors in a nested tuple",
    "tuple_parameters": "so do the groups",
    "odd_names": "tensors and sizes have names that are no identifiers",
    "few_processors": "it is meant for so small a GPU that small products get large tiles",
    "tf32": 'it is marked as precision="tf32" marks it',
    "parameter_per_use": "a group takes a tensor once for each use of it",
    "unused_parameter": "a group takes a tensor that it ignores",
    "shape_argument": "a group takes its symbolic sizes as a shape",
    "shape_expression": "a group takes an extent such as n * 2 as a size of its own",
    "match_cast": "a group knows only the rank of its first tensor, and casts it",
    "size_check": "a group casts its first tensor to the sizes that it turns out to have, and back",
    "unknown_shape": "a group knows only the rank of its first tensor",
    "shape_result": "a group also returns the shape of its first result",
    "nested_results": "a group returns a nested tuple",
    "repeated_result": "a group returns its first result twice",
    "passed_through": "a group returns one of its parameters",
    "no_dataflow": "the groups have no dataflow blocks",
    "public_group": "the groups have global symbols",
    "fuse_ops_names": "the groups have global symbols and are named as FuseOps names them",
    "foreign_group": "the first group is meant for another compiler",
    "bound_group": "main binds each group to a variable",
    "branch": "main calls each group from both branches of an if",
    "local_function": "main calls each group from a local function",
    "unlegalized": "Relax operators are left as they are in the groups",
    "opt_level_0": "the pass is to run at optimization level 0",
    "misfit_dtype": "the first callee is swapped for one of another dtype",
    "misfit_shape": "the first callee is swapped for one with other sizes",
    "misfit_arity": "the first callee is swapped for one with another parameter",
    "reject": 'the pass is to run with unschedulable="reject"',
}


@dataclass(frozen=True)
class Input:
    """A value that no call computes."""

    name: str
    type: Tensor
    fill: str = "quarters"
    """Which numbers it holds: see `random_tensor`."""
    form: str = "argument"
    """An argument of main, an inline_constant or a bound_constant."""


@dataclass(frozen=True)
class Node:
    """One call."""

    name: str
    operator: Operator
    operands: tuple[str, ...]
    place: str = ""
    """Empty in main. Adjacent nodes whose places start alike share a group; "ab" is inside "a"."""

    @property
    def overwritten(self) -> list[str]:
        """The operands that it updates in place."""
        return [self.operands[target] for target in self.operator.overwrites]

    def results(self, operands: Sequence[Tensor]) -> list[Value]:
        require(self.operator.accepts(operands[0]), "the operator must take its first operand")
        types = self.operator.infer(operands)
        require(all(t.elements <= MOST_ELEMENTS for t in types), "the results must be small")
        if len(types) == 1:
            return [Value(self.name, types[0])]
        return [Value(f"{self.name}_{index}", its_type) for index, its_type in enumerate(types)]


@dataclass(frozen=True)
class Program:
    """A module and its inputs, as plain data."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    traits: tuple[str, ...] = ()
    """Keys of `TRAITS`."""
    seed: int = 0
    """For the numbers in the inputs."""

    @cached_property
    def results(self) -> dict[str, list[Value]]:
        """What each node and each input defines."""
        types = {x.name: x.type for x in self.inputs}
        results = {x.name: [Value(x.name, x.type)] for x in self.inputs}
        for node in self.nodes:
            require(types.keys() >= set(node.operands), "the operands must be defined")
            results[node.name] = node.results([types[name] for name in node.operands])
            types.update(results[node.name])
        return results

    @cached_property
    def types(self) -> dict[str, Tensor]:
        return dict(value for values in self.results.values() for value in values)

    @property
    def arguments(self) -> list[Input]:
        return [x for x in self.inputs if x.form == "argument"]

    @property
    def is_grouped(self) -> bool:
        """Whether it has Primitive functions of its own, so that FuseOps has no part in it."""
        return any(node.place for node in self.nodes)

    @property
    def misfit(self) -> str | None:
        return next((trait for trait in self.traits if trait in MISFITS), None)

    @property
    def callees(self) -> list[Callee]:
        return [node.operator for node in self.nodes if isinstance(node.operator, Callee)]

    def names_defined_by(self, node: Node) -> list[str]:
        return [value.name for value in self.results[node.name]]

    def pruned(self) -> Program:
        """Without the nodes and inputs that no output depends on."""
        live, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if live.intersection(self.names_defined_by(node)):
                live.update(node.operands)
                nodes.append(node)
        inputs = tuple(x for x in self.inputs if x.name in live)
        return replace(self, inputs=inputs, nodes=tuple(reversed(nodes)))

    def operator_names(self) -> set[str]:
        return {node.operator.name for node in self.nodes}

    def features(self) -> set[str]:
        """Everything notable about it but its operators."""
        return {*self.traits, *self._tensor_features(), *self._call_features()}

    def _tensor_features(self) -> Iterator[str]:
        for x in self.inputs:
            yield from {x.fill, x.form} - {Input.fill, Input.form}
        for its_type in self.types.values():
            yield from {its_type.dtype} - {"float32"}
            yield from (f"extent_{size}" for size in its_type.sizes if size < 2)
            if not its_type.shape:
                yield "scalar_argument" if its_type.is_scalar else "rank_0"
            if its_type.symbols:
                yield "symbolic_size"

    def _call_features(self) -> Iterator[str]:
        for callee in self.callees:
            usual = vars(Callee.style)
            yield from (v for field, v in vars(callee.style).items() if v != usual[field])
        flags = {
            "several_outputs": len(self.outputs) > 1,
            "dead_call": self.pruned().nodes != self.nodes,
            "written_group": self.is_grouped,
            "nested_group": any(len(node.place) > 1 for node in self.nodes),
            "in_place": any(node.overwritten for node in self.nodes),
            "long_row": any(n >= LONG_ROW for its in self.types.values() for n in its.sizes),
            "operand_twice": any(len(set(n.operands)) < len(n.operands) for n in self.nodes),
        }
        yield from (feature for feature, holds in flags.items() if holds)
