"""The TVMScript of a description: its callees, its groups and main."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusetir.passes.precision.api import WANTS_TF32
from fusetir.testing.programs.operators.base import Value
from fusetir.testing.programs.operators.callee import Callee
from fusetir.testing.programs.prim_func import Style, indent
from fusetir.testing.programs.program import Node, Program
from fusetir.testing.programs.reference import input_array
from fusetir.testing.programs.relax_function import (
    Item,
    Nest,
    RelaxFunction,
    expression,
    nested,
    packed,
)
from fusetir.testing.programs.tensors import Symbol, Tensor, tuple_script

CALLER_TRAITS = {"bound_group", "branch", "local_function"}
"""With any of these, main cannot be one dataflow block."""
MISFIT = "misfit"


def module_script(program: Program) -> str:
    """The source of a class `Module`, in terms of `I`, `R` and `T`."""
    functions = ("\n".join(indent(lines)) for lines in _Writer(program).write())
    attributes = f"    I.module_attrs({{{WANTS_TF32!r}: True}})\n\n" * ("tf32" in program.traits)
    return f"@I.ir_module\nclass Module:\n{attributes}" + "\n\n".join(functions) + "\n"


def in_main_order(program: Program, arguments: Sequence[Item], condition: Item) -> list[Nest]:
    """What main takes, given an item for each argument and one for the branches' condition."""
    items: list[Nest] = list(arguments)
    if "tuple_inputs" in program.traits:
        items = packed(items, [x.type for x in program.arguments])
    return items + [condition] * ("branch" in program.traits)


def first_callee(program: Program) -> str:
    return f"{program.callees[0].kind}0"


def _one_or_tuple(names: Sequence[str]) -> Nest:
    return names[0] if len(names) == 1 else tuple(names)


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.traits, self.types = program, set(program.traits), dict(program.types)
        self.constants = {
            x.name: f'R.const({input_array(program, x).tolist()}, "{x.type.dtype}")'
            for x in program.inputs
            if x.form != "argument"
        }
        self.inline = {x.name for x in program.inputs if x.form == "inline_constant"}
        self.functions: list[list[str]] = []
        """Each before its callers."""
        self.callee_names: dict[str, str] = {}
        self.group_numbers = itertools.count()

    def write(self) -> list[list[str]]:
        program = self.program
        main = RelaxFunction("main", is_dataflow=not self.traits & CALLER_TRAITS)
        arguments = [Value(x.name, x.type) for x in program.arguments]
        for nest in in_main_order(program, arguments, Value("flag", Tensor((), "bool"))):
            main.take(nest)
        for name, constant in self.constants.items():
            if name not in self.inline or name in program.outputs:
                main.bind(name, constant)
        self._write_nodes(main, program.nodes, set(program.outputs), depth=0)
        misfits = [self._misfit()] if program.misfit else []
        return [*misfits, *self.functions, main.definition(_one_or_tuple(program.outputs))]

    def _misfit(self) -> list[str]:
        """A PrimFunc that cannot stand in for the first callee."""
        callee, types = (
            self.program.callees[0],
            [self.types[x] for x in self.program.nodes[0].operands],
        )
        if self.program.misfit == "misfit_arity":
            callee = replace(callee, style=Style(body="unused_handle"))
        elif self.program.misfit == "misfit_dtype":
            types = [replace(its, dtype="int16") for its in types]
        else:
            types = [replace(its, shape=tuple(n + 2 for n in its.shape)) for its in types]
        return callee.definition(MISFIT, types)

    def _write_nodes(
        self, function: RelaxFunction, nodes: Sequence[Node], returned: set[str], depth: int
    ) -> None:
        done = 0
        for label, adjacent in itertools.groupby(nodes, lambda node: node.place[depth : depth + 1]):
            run = list(adjacent)
            done += len(run)
            if label:
                needed = returned.union(*(node.operands for node in nodes[done:]))
                self._write_group(function, run, needed, depth)
            else:
                for node in run:
                    self._write_call(function, node)

    def _write_call(self, function: RelaxFunction, node: Node) -> None:
        operands = [
            Value(self.constants[name] if name in self.inline else name, self.types[name])
            for name in node.operands
        ]
        if isinstance(node.operator, Callee):
            call = node.operator.script(operands, self._callee_name(node.operator, operands))
        else:
            call = node.operator.script(operands)
        own, types = f"{node.name}_", [operand.type for operand in operands]
        for helper in node.operator.helpers(types):
            self.functions.append([line.replace("$", own) for line in helper])
        *steps, value = call.replace("$", own).splitlines()
        function.is_pure &= node.operator.is_pure
        if node.operator.fits_a_dataflow_block:
            function.lines += [*steps, f"{node.name} = {value}"]
        else:
            function.interrupt([*steps, f"{node.name} = {value}"])
        results = self.program.names_defined_by(node)
        if len(results) > 1:
            function.unpack(node.name, tuple(results))

    def _callee_name(self, callee: Callee, operands: Sequence[Value]) -> str:
        """Define the PrimFunc, unless an earlier call has the same one."""
        types = [operand.type for operand in operands]
        key = "\n".join(callee.definition("callee", types))
        if key not in self.callee_names:
            name = self.callee_names[key] = f"{callee.kind}{len(self.callee_names)}"
            self.functions.append(callee.definition(name, types))
        return self.callee_names[key]

    def _write_group(
        self, caller: RelaxFunction, nodes: list[Node], needed: set[str], depth: int
    ) -> None:
        """Define a group that holds `nodes`, and call it. The caller goes on to use `needed`."""
        group = self._new_group()
        nodes, sources = self._with_parameters(nodes)
        arguments = self._declare_parameters(group, sources, nodes)
        spellings = self._extents_to_rename(nodes, sources)
        arguments += self._declare_sizes(group, sources, spellings)
        returned = self._results(nodes, sources, needed)
        self._write_nodes(group, nodes, set(returned), depth + 1)

        received = [sources.get(name, name) for name in returned]
        if "shape_result" in self.traits and not spellings:
            returned.append(f"R.shape([{', '.join(map(str, self.types[returned[0]].shape))}])")
            received.append(f"{group.name}_shape")
        arrange = nested if "nested_results" in self.traits else _one_or_tuple
        text = "\n".join(group.definition(arrange(returned)))
        for extent, name in spellings.items():
            text = text.replace(extent, name)
        self.functions.append(text.splitlines())

        result = f"{group.name}_out"
        self._write_group_call(caller, group, arguments, result)
        caller.unpack(result, arrange(received))

    def _new_group(self) -> RelaxFunction:
        number, traits = next(self.group_numbers), self.traits
        name = f"fused_group_{number}" if "fuse_ops_names" in traits else f"group_{number}"
        attributes: dict[str, object] = {"Primitive": True}
        if "foreign_group" in traits and number == 0:
            attributes["Composite"] = "vendor.kernel"
        is_private = traits.isdisjoint({"public_group", "fuse_ops_names"})
        return RelaxFunction(name, "no_dataflow" not in traits, is_private, attributes)

    def _with_parameters(self, nodes: list[Node]) -> tuple[list[Node], dict[str, str]]:
        """`nodes` in terms of a group's parameters, and the caller's value for each of those."""
        inside = self.inline.union(*map(self.program.names_defined_by, nodes))
        sources: dict[str, str] = {}

        def parameter(source: str, is_new: bool) -> str:
            name = f"{source}_p{len(sources)}" if is_new else source
            sources[name], self.types[name] = source, self.types[source]
            return name

        def inner_name(name: str) -> str:
            is_new = "parameter_per_use" in self.traits and name in sources
            return name if name in inside else parameter(name, is_new)

        nodes = [replace(node, operands=tuple(map(inner_name, node.operands))) for node in nodes]
        if "unused_parameter" in self.traits and sources:
            parameter(next(iter(sources)), is_new=True)
        return nodes, sources

    def _declare_parameters(
        self, group: RelaxFunction, sources: dict[str, str], nodes: list[Node]
    ) -> list[str]:
        """Returns the caller's arguments."""
        types = [self.types[name] for name in sources]
        params: list[Nest] = [*map(Value, sources, types)]
        arguments: list[Nest] = list(sources.values())
        if "tuple_parameters" in self.traits:
            params, arguments = packed(params, types), packed(arguments, types)
        for param in params:
            group.take(param)
        if params and isinstance(params[0], Value) and not params[0].type.is_scalar:
            self._blur(group, params[0], nodes)
        return [*map(expression, arguments)]

    def _blur(self, group: RelaxFunction, param: Value, nodes: list[Node]) -> None:
        """Say less of a parameter in the signature, or more in a cast, as the traits ask."""
        shape, dtype = tuple_script(param.type.shape), param.type.dtype
        only_rank = f'R.Tensor(ndim={param.type.rank}, dtype="{dtype}")'
        # An operator infers its type from its operands, and an update returns its operand's.
        users = [node for node in nodes if param.name in node.operands]
        is_only_read = "passed_through" not in self.traits and all(
            isinstance(n.operator, Callee) and not n.overwritten and n.place == nodes[0].place[:1]
            for n in users
        )
        if "match_cast" in self.traits or ("unknown_shape" in self.traits and is_only_read):
            group.params[param.name] = only_rank
        casts = [shape] * ("match_cast" in self.traits)
        if "size_check" in self.traits:
            casts = [*casts, tuple_script(param.type.sizes), shape]
        for cast in casts:
            group.bind(param.name, f'R.match_cast({param}, R.Tensor({cast}, "{dtype}"))')

    def _extents_to_rename(self, nodes: list[Node], sources: dict[str, str]) -> dict[str, str]:
        """New names for the compound extents of a group's parameters, the longest first."""
        # TVM could not prove that an extent which a call computes is one of the new names.
        if "shape_expression" not in self.traits or len({node.place for node in nodes}) > 1:
            return {}
        callees = [node.operator for node in nodes if isinstance(node.operator, Callee)]
        if len(callees) < len(nodes) or any(c.kind in ("join", "stretch") for c in callees):
            return {}
        extents = {n.text for x in sources for n in self.types[x].shape if isinstance(n, Symbol)}
        compound = sorted((e for e in extents if not e.isidentifier()), key=lambda e: (-len(e), e))
        return {extent: f"e{index}" for index, extent in enumerate(compound)}

    def _declare_sizes(
        self, group: RelaxFunction, sources: dict[str, str], spellings: dict[str, str]
    ) -> list[str]:
        """Add a shape parameter if one is needed or asked for. Returns the caller's argument."""
        passed = set(group.symbols)
        if not self.traits & {"shape_argument", "match_cast", "unknown_shape"}:
            passed.difference_update(*(self.types[name].defined_symbols for name in sources))
        sizes = {symbol: symbol for symbol in sorted(passed)} | spellings
        if not sizes:
            return []
        group.symbols.update(spellings.values())
        group.params["sizes"] = f"R.Shape({list(sizes.values())})".replace("'", '"')
        return [f"R.shape([{', '.join(sizes)}])"]

    def _results(self, nodes: list[Node], sources: dict[str, str], needed: set[str]) -> list[str]:
        defined = [name for node in nodes for name in self.program.names_defined_by(node)]
        results = [name for name in defined if name in needed] or defined[-1:]
        if "repeated_result" in self.traits:
            results.append(results[0])
        if "passed_through" in self.traits:
            tensors = [name for name in sources if not self.types[name].is_scalar]
            results = sorted(tensors, key=lambda name: name not in needed)[:1] + results
        return results

    def _write_group_call(
        self, caller: RelaxFunction, group: RelaxFunction, arguments: list[str], result: str
    ) -> None:
        traits = self.traits if caller.name == "main" else set()
        callee = f"Module.{group.name}"
        if "local_function" in traits:
            local = RelaxFunction(f"{group.name}_local", is_dataflow=False, params=group.params)
            local.bind("forwarded", f"{callee}({', '.join(group.params)})")
            caller.lines += local.definition("forwarded")
            callee = local.name
        elif "bound_group" in traits:
            caller.bind(f"{group.name}_alias", callee)
            callee = f"{group.name}_alias"
        call = f"{callee}({', '.join(arguments)})"
        if "branch" in traits:
            branch = indent([f"{result} = {call}"])
            caller.lines += ["if flag:", *branch, "else:", *branch]
        else:
            caller.bind(result, call)
