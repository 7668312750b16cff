"""Every candidate of every template is right, at each width of vector."""

import numpy as np
import pytest
import tvm
from tvm import relax, s_tir
from tvm.relax import op

from fusetir.backends.choice import backend_for
from fusetir.backends.cpu.templates import TEMPLATES
from fusetir.backends.schedule import plan_schedule, with_offers, write_function
from fusetir.partition.backend import Offer
from fusetir.passes.scheduling.selection import read_program
from fusetir.passes.stages import Stages
from fusetir.testing import run_on_cpu
from tests.cpu.support import AVX2, TARGETS, check, scheduled
from tests.gpu.catalogue import OPERATORS
from tests.gpu.support import assert_close, conv, exact, inputs, module, normalised, softmax
from tests.gpu.test_candidates import attention, attention_in_numpy

# The arguments of each are in the order in which its fused function takes them.
KERNELS = {
    "map": (op.exp, np.exp, (9001,)),
    "transpose": (op.permute_dims, np.transpose, (131, 270)),
    "row": (op.nn.softmax, lambda x: softmax(x, -1), (3, 2501)),
    "rows": (lambda x: op.sum(x, 1), lambda x: x.sum(1), (1027, 1030)),
    "column": (lambda x: op.sum(x, 0), lambda x: x.sum(0), (301, 1033)),
    "split": (op.sum, np.sum, (300_001,)),
    "window": (
        lambda x, w: op.nn.conv2d(x, w, groups=3),
        lambda x, w: conv(x, w, groups=3),
        *((1, 3, 9, 37), (3, 1, 3, 3)),
    ),
    "product": (op.matmul, np.matmul, (31, 530), (530, 67)),
    "two rows": (op.matmul, np.matmul, (2, 70), (70, 67)),
    "quantised": (
        lambda w, x: op.matmul(x, op.permute_dims(w.astype("float32"))),
        lambda w, x: x @ w.T,
        *(((37, 330), "int8"), (3, 330)),
    ),
    "attention": (attention, attention_in_numpy, (150, 12), (37, 12), (150, 10)),
}


def schedule_of(target, function, *specs):
    fused, _ = Stages(module(function, *specs), target).fusion
    (kernel,) = (f for f in fused.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    return plan_schedule(read_program(kernel), backend_for(target))


def with_candidates(schedule, candidates, backend):
    """A module whose `main` gives the kernel's result once for each candidate."""
    *given, result = (
        relax.TensorType(list(p.shape), str(p.dtype)) for p in schedule.program.function.params
    )
    params, builder = [relax.Var("x", ty) for ty in given], relax.BlockBuilder()
    with builder.function("main", params):
        results = []
        for candidate in candidates:
            chosen = with_offers(schedule, [Offer((candidate,), {})], backend)
            written = s_tir.renew_defs(write_function(chosen, backend, takes_scratch=False))
            callee = builder.add_func(written, "f")
            results.append(builder.emit(relax.call_tir(callee, params, result)))
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("target", TARGETS)
def test_each_candidate_is_right(name, target):
    """All of them for one target, and the best two for the others."""
    target, (function, reference, *specs) = TARGETS[target], KERNELS[name]
    schedule, args = schedule_of(target, function, *specs), inputs(*specs)
    candidates = schedule.offers[0].candidates[: None if target is AVX2 else 2]
    results = run_on_cpu(with_candidates(schedule, candidates, backend_for(target)), args)
    assert_close(results, [reference(*map(exact, args))] * len(candidates))


def test_those_kernels_reach_every_template_and_a_split():
    best = [schedule_of(AVX2, f, *specs).offers[0].best for f, _, *specs in KERNELS.values()]
    assert {each.template for each in best} == {each.name for each in TEMPLATES}
    assert any(each.split > 1 for each in best)


@pytest.mark.parametrize(
    ("function", "spec", "template"),
    [
        (lambda x: op.sum(x, 0), (16384, 1024), "column"),
        (lambda x: op.sum(x, 1), (16384, 1024), "row"),
        (lambda x: op.sum(x, 1), (1 << 20, 3), "map"),
    ],
)
def test_a_large_tensor_is_read_in_its_own_order(function, spec, template):
    assert schedule_of(AVX2, function, spec).offers[0].best.template == template


def test_a_sum_that_all_outputs_need_is_not_taken_again_by_each_task():
    fused, _ = Stages(module(op.nn.softmax, (1, 2_000_000)), AVX2).fusion
    functions = (f for f in fused.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    schedules = (plan_schedule(read_program(each), backend_for(AVX2)) for each in functions)
    maps = [each for s in schedules for each in s.launches if each.family == "map"]
    assert maps and all(each.template.anatomy.length <= 64 for each in maps)


@pytest.mark.parametrize("shape", [(2_000_000,), (700_000, 3), (70_000, 40)])
def test_a_part_of_a_long_sum_stops_where_the_next_begins(shape):
    assert "split" in check(lambda x: op.sum(x * x, 0), lambda x: (x * x).sum(0), shape)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: op.flip(x, 1), lambda x: x[:, ::-1]),
        (lambda x: op.repeat(x, 2, 1), lambda x: x.repeat(2, 1)),
        (lambda x: op.strided_slice(x, [1], [1], [98], [3]), lambda x: x[:, 1::3]),
        (lambda x: op.strided_slice(x, [1], [97], [0], [-2]), lambda x: x[:, 97:0:-2]),
    ],
)
def test_lanes_are_picked_from_their_neighbours(function, reference):
    check(function, reference, (5, 98))


def layer(x, w):
    ones = relax.const(np.ones(24, "float32"))
    hidden = op.nn.layer_norm(op.matmul(x, w), ones, ones, -1)
    return attention(hidden, hidden, hidden), op.sum(hidden, 0)


def test_one_build_serves_every_size():
    specs = ("n", "k"), ("k", 24)
    mod = scheduled(module(layer, *specs))
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    for n, k in (1, 1), (7, 33), (150, 600):
        x, w = inputs(*specs, n=n, k=k)
        hidden = normalised(exact(x) @ w, -1) + 1
        results = [each.numpy() for each in main(*map(tvm.runtime.tensor, (x, w)))]
        assert_close(results, [attention_in_numpy(*[hidden] * 3), hidden.sum(0)])


BATCHES = 12


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_operator_agrees_with_its_plain_loops(batch):
    """Many to a module, which builds sooner."""
    cases = list(OPERATORS.values())[batch::BATCHES]
    specs = [spec for _, *own in cases for spec in own]

    def each(*args):
        given, emit = iter(args), relax.BlockBuilder.current().emit
        return tuple(emit(function(*(next(given) for _ in own))) for function, *own in cases)

    mod, args = module(each, *specs), inputs(*specs, n=5)
    target = list(TARGETS.values())[batch % len(TARGETS)]
    assert_close(run_on_cpu(scheduled(mod, target), args), run_on_cpu(mod, args))
