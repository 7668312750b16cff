"""What a function uses each of its inputs for, and so which values are valid and telling."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from fusetir.compat.graph import shape_in
from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.tir import dtype_of, find
from fusetir.tools.verification.dataflow import Node, Path, dataflow

_SYMBOLIC_EXTENT = 16
"""A first guess, which the caller lowers if the unfused module refuses an index."""
_MOST_TURNS = 8
_BYTES = ("int8", "uint8")
_WIDEST_CODE = 8
"""In bits. It is assumed of a word that is shifted, unless a mask says less."""


@dataclass(frozen=True)
class Role:
    limit: float = math.inf
    """For an index or a loop count: the shortest axis that it may index."""
    is_distinct: bool = False
    """Whether it says where a block stores, whose spatial axes promise that no place repeats."""
    code_bits: float = math.inf
    """For quantised weights: the bits of one code."""
    gain: float = 0
    """For the scales of such weights: about how much a product with their codes magnifies."""

    @property
    def is_index(self) -> bool:
        return self.limit < math.inf

    @property
    def holds_codes(self) -> bool:
        return self.code_bits < math.inf and not self.is_index

    def __or__(self, other: "Role") -> "Role":
        return Role(
            min(self.limit, other.limit),
            self.is_distinct or other.is_distinct,
            min(self.code_bits, other.code_bits),
            max(self.gain, other.gain),
        )


Roles = Mapping[Path, Role]


def roles_of(lowered: tvm.IRModule, entry: str) -> dict[Path, Role]:
    """The role of each tensor and scalar among the arguments of `entry`."""
    nodes = dataflow(lowered, entry)
    roles = _roles_of_integers(nodes)
    weights = [n for n in nodes if n.path and n.path[0] >= first_weight(lowered[entry])]
    for node in set(nodes).difference(weights):
        if node.path and roles[node].code_bits == 8 and node.dtype in _BYTES:
            # Whole bytes that are not weights may be a mask.
            roles[node] = replace(roles[node], code_bits=math.inf)
    for scale, gain in _scales(nodes, weights, roles):
        roles[scale] |= Role(gain=gain)
    return {node.path: roles[node] for node in nodes if node.path}


def is_index(roles: Roles, path: Path) -> bool:
    """A parameter of no stated type has one role for all that is passed in it."""
    return any(roles[path[:n]].is_index for n in range(1, len(path) + 1) if path[:n] in roles)


def first_weight(function: Any) -> int:
    return int(function.attrs.get("num_input", 1))


def axes_of(access: Any) -> list[tuple[Any, Any]]:
    """The indices of a load or a store, each with the extent of its axis."""
    buffer = access.source if isinstance(access, ir.TensorLoad) else access.buffer
    return list(zip(access.indices[:], buffer.shape[:], strict=True))


def _roles_of_integers(nodes: Sequence[Node]) -> defaultdict[Node, Role]:
    """From the last call to the first: an operand serves its kernel, and what the result serves."""
    roles: defaultdict[Node, Role] = defaultdict(Role)
    in_kernel = functools.cache(_roles_in_kernel)
    for node in reversed(nodes):
        own = roles[node]
        inherited = Role(own.limit, own.is_distinct)
        if node.is_direct:
            (kernel,) = node.kernels
            direct = [in_kernel(kernel)[param] for param in kernel.params]
            if own.is_index and _stores_only_below(kernel, own.limit):
                inherited = Role()
        else:
            limits = (role.limit for each in node.kernels for role in in_kernel(each).values())
            direct = [Role(min(limits, default=math.inf))] * len(node.operands)
        pairs = zip(node.operands, direct, strict=False)
        integers = [(operand, role) for operand, role in pairs if not is_float(operand.dtype)]
        for operand, role in integers:
            roles[operand] |= role | inherited
        if integers:
            # Words come before the amounts that they are shifted by, and before their indices.
            roles[integers[0][0]] |= Role(code_bits=own.code_bits)
    return roles


def _roles_in_kernel(kernel: Any) -> defaultdict[Any, Role]:
    """Follows each use back through the kernel's stores and bindings, to its parameters."""
    sources: defaultdict[Any, list[Any]] = defaultdict(list)
    for store in find(kernel.body, tirx.BufferStore):
        sources[store.buffer].append(store.value)
    for binding in find(kernel.body, tirx.Bind):
        sources[binding.var].append(binding.value)
    followed = {*sources, *kernel.params}
    roles: defaultdict[Any, Role] = defaultdict(Role)
    pending = [*_uses_as_indices(kernel.body), *_uses_as_words(kernel.body)]
    while pending:
        expression, role = pending.pop()
        used = _variables(expression if role.is_index else _unshifted(expression)) & followed
        changed = [var for var in used if roles[var] | role != roles[var]]
        if changed and not (role.is_index and _is_below(expression, role.limit)):
            for var in changed:
                roles[var] |= role
                pending += [(value, role) for value in sources[var]]
    return roles


def _uses_as_indices(body: Any) -> Iterator[tuple[Any, Role]]:
    blocks = (block for block in find(body, s_tir.SBlock) if _is_spatial(block))
    parallel = {store for block in blocks for store in find(block.body, tirx.BufferStore)}
    for access in find(body, (ir.TensorLoad, tirx.BufferStore)):
        for index, extent in axes_of(access):
            yield index, Role(getattr(extent, "value", _SYMBOLIC_EXTENT), access in parallel)
    for loop in find(body, tirx.For):
        yield from ((end, Role(_MOST_TURNS)) for end in (loop.min, loop.extent))
    for loop in find(body, tirx.While):
        yield loop.condition, Role(_MOST_TURNS)


def _is_spatial(block: Any) -> bool:
    return {axis.iter_type for axis in block.iter_vars} == {tirx.IterVar.DataPar}


def _uses_as_words(body: Any) -> Iterator[tuple[Any, Role]]:
    for shift in find(body, tirx.RShift):
        yield shift.a, Role(code_bits=_WIDEST_CODE)
    for widening in find(body, tirx.Cast):
        if dtype_of(widening.value) in _BYTES and bytes_of(dtype_of(widening)) > 1:
            yield widening.value, Role(code_bits=8)
    for call in find(body, ir.Call):
        if getattr(call.op, "name", "") == "tirx.reinterpret" and dtype_of(call.args[0]) in _BYTES:
            yield call.args[0], Role(code_bits=8)
    for masking in find(body, (tirx.BitwiseAnd, tirx.FloorMod, tirx.Mod)):
        if isinstance(masking.b, tirx.IntImm):
            count = masking.b.value + isinstance(masking, tirx.BitwiseAnd)
            if count > 1 and count.bit_count() == 1:
                yield masking.a, Role(code_bits=min(math.log2(count), _WIDEST_CODE))


def _unshifted(expression: Any) -> Any:
    """Without its indices, or the amounts that it shifts by."""
    return tvm_ffi.structural_map(
        expression,
        [(ir.TensorLoad, lambda load: _anywhere_in(load.source))]
        + [(shift, lambda shifted: shifted.a) for shift in (tirx.RShift, tirx.LShift)],
    )


def _anywhere_in(buffer: Any) -> Any:
    return tirx.BufferLoad(buffer, [0] * len(buffer.shape))


def _variables(expression: Any) -> set[Any]:
    return {*(load.source for load in find(expression, ir.TensorLoad)), *find(expression, ir.Var)}


def _stores_only_below(kernel: Any, limit: float) -> bool:
    stores = find(kernel.body, tirx.BufferStore)
    return bool(stores) and all(_is_below(store.value, limit) for store in stores)


def _is_below(expression: Any, limit: float) -> bool:
    """Whether it is a valid index whatever the data, as a code that is looked up in a table is."""
    if "int" not in dtype_of(expression):
        return False
    bound = tvm.sym.Analyzer().const_int_bound(expression)
    return bool(bound.min_value >= 0 and bound.max_value < limit)


def _scales(
    nodes: Sequence[Node], weights: Sequence[Node], roles: Mapping[Node, Role]
) -> Iterator[tuple[Node, float]]:
    """For each tensor of codes, the largest of the float weights that it is first multiplied by."""
    gains = defaultdict(float, {each: _gain(each, roles[each]) for each in weights})
    # For each value that no activation goes into: the float weights that do.
    floats = {each: {each} if is_float(each.dtype) else set() for each in weights}
    multiplies = functools.cache(_multiplies_floats)
    for node in (node for node in nodes if not node.path):
        if all(operand in floats for operand in node.operands):
            floats[node] = set().union(*(floats[operand] for operand in node.operands))
        gains[node] = max((gains[operand] for operand in node.operands), default=0)
        met = {w for each in node.operands if not gains[each] for w in floats.get(each, ())}
        if gains[node] and met and any(map(multiplies, node.kernels)):
            largest = max(map(_elements, met))
            yield from ((scale, gains[node]) for scale in met if _elements(scale) == largest)
            gains[node] = 0


def _multiplies_floats(kernel: Any) -> bool:
    return any(is_float(dtype_of(product)) for product in find(kernel.body, tirx.Mul))


def _gain(weight: Node, role: Role) -> float:
    """A usual code, times the root of a row's length if the matrix were square."""
    if not role.holds_codes:
        return 0
    codes = _elements(weight) * 8 * bytes_of(weight.dtype) / role.code_bits
    return float(2**role.code_bits / math.sqrt(12) * codes**0.25)


def _elements(weight: Node) -> int:
    extents = shape_in(weight.ty) or ()
    return math.prod(getattr(extent, "value", _SYMBOLIC_EXTENT) for extent in extents)
