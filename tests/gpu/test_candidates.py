"""Every candidate, and not only the cheapest, is data, fits the device, and gives right values."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax, s_tir
from tvm.relax import op

from fusetir.backends.gpu.backend import GpuBackend
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.templates import TEMPLATES
from fusetir.backends.schedule import plan_schedule, with_offers, write_function
from fusetir.partition.backend import Candidate
from fusetir.passes.scheduling.selection import read_program
from fusetir.passes.stages import Stages
from fusetir.testing import run_kernels
from tests.gpu.support import H100, assert_close, conv, exact, inputs, module, softmax

BACKEND = GpuBackend(Device.of(H100))


def half(*shape):
    return shape, "float16"


def attention(k, q, v):
    return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(k))), v)


def attention_in_numpy(k, q, v):
    return softmax(q @ k.T, -1) @ v


def quantised(codes, x):
    return op.linear(x, op.astype(codes, x.ty.dtype.dtype))


def quantised_in_numpy(codes, x):
    return x @ codes.T


# The arguments of each are in the order in which its fused function takes them.
KERNELS = {
    "map": (op.exp, np.exp, (9001,)),
    "lines": (lambda y, x: op.exp(y) * x, lambda y, x: np.exp(y) * x, half(19, 1), half(19, 171)),
    "transpose": (op.permute_dims, np.transpose, half(70, 72)),
    "odd transpose": (
        lambda x, y: op.permute_dims(x, [0, 2, 1]) * y,
        lambda x, y: x.transpose(0, 2, 1) * y,
        *(half(2, 67, 70), half(2, 70, 67)),
    ),
    "row": (op.nn.softmax, lambda x: softmax(x, -1), (3, 2500)),
    "long unaligned row": (op.nn.softmax, lambda x: softmax(x, -1), (3, 16_387)),
    "column": (lambda x: op.nn.softmax(x, 0), lambda x: softmax(x, 0), (300, 36)),
    "scan": (lambda x: op.cumsum(x, 1), lambda x: np.cumsum(x, 1), (3, 300)),
    "split-row": (op.max, np.max, (33_001,)),
    "contraction": (op.matmul, np.matmul, (70, 20), (20, 67)),
    "tensor-contraction": (
        lambda w, x: op.matmul(x, op.permute_dims(w)),
        lambda w, x: x @ w.T,
        *(half(72, 136), half(66, 136)),
    ),
    "unaligned lines": (
        lambda w, x: op.linear(x, w),
        lambda w, x: x @ w.T,
        *(half(40, 131), half(9, 131)),
    ),
    "narrow copies": (op.matmul, np.matmul, half(40, 132), half(132, 70)),
    "unaligned stream": (op.matmul, np.matmul, half(3, 101), half(101, 333)),
    "convolution": (
        lambda x, w: op.nn.conv2d(x, w, padding=1),
        lambda x, w: conv(x, w, pad=1),
        *(half(1, 16, 6, 7), half(8, 16, 3, 3)),
    ),
    "window": (
        lambda x, w: op.nn.conv2d(x, w, padding=2, groups=3),
        lambda x, w: conv(x, w, pad=2, groups=3),
        *(half(2, 3, 11, 24), half(3, 1, 5, 5)),
    ),
    "teams": (op.matmul, np.matmul, half(40, 264), half(264, 48)),
    "tensor-stream": (quantised, quantised_in_numpy, ((16, 200), "int8"), half(2, 200)),
    "stream": (quantised, quantised_in_numpy, ((8, 40), "int8"), (2, 40)),
    "split-product": (op.matmul, np.matmul, half(5, 1024), half(1024, 8)),
    "attention": (attention, attention_in_numpy, (40, 8), (20, 8), (40, 8)),
    "tensor-attention": (attention, attention_in_numpy, half(70, 8), half(75, 8), half(70, 8)),
    "wide-head": (attention, attention_in_numpy, half(70, 96), half(75, 96), half(70, 96)),
}


def schedule_of(function, *specs):
    fused, _ = Stages(module(function, *specs), H100).fusion
    (kernel,) = (f for f in fused.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    return plan_schedule(read_program(kernel, for_a_gpu=True), BACKEND)


def with_every_candidate(schedule):
    """A module whose `main` gives the kernel's result once for each candidate."""
    offer, *_ = schedule.offers
    *given, result = (
        relax.TensorType(list(p.shape), str(p.dtype)) for p in schedule.program.function.params
    )
    params, builder = [relax.Var("x", ty) for ty in given], relax.BlockBuilder()
    with builder.function("main", params):
        results = []
        # Those for the parts of a split are the templates' own, so one of each split will do.
        splits = {each.split: each for each in offer.candidates if each.split > 1}
        for candidate in splits.values() or offer.candidates:
            stored = Candidate.from_dict(json.loads(json.dumps(candidate.to_dict())))
            assert stored == candidate
            chosen = with_offers(schedule, [replace(offer, candidates=(stored,))], BACKEND)
            written = s_tir.renew_defs(write_function(chosen, BACKEND, takes_scratch=False))
            results.append(
                builder.emit(relax.call_tir(builder.add_func(written, "f"), params, result))
            )
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()


@pytest.mark.parametrize("name", KERNELS)
def test_each_candidate_is_right_after_a_trip_through_json(name):
    function, reference, *specs = KERNELS[name]
    args = inputs(*specs)
    results = run_kernels(with_every_candidate(schedule_of(function, *specs)), H100, args)
    assert len(results) > 1
    assert_close(results, [reference(*map(exact, args))] * len(results))


def test_those_kernels_reach_every_template_and_a_split():
    offers = (schedule_of(function, *specs).offers[0] for function, _, *specs in KERNELS.values())
    candidates = [candidate for offer in offers for candidate in offer.candidates]
    assert {each.template for each in candidates} == {each.name for each in TEMPLATES} - {"plain"}
    assert {each.template for each in candidates if each.split > 1} == {"row", "tensor-contraction"}


def test_every_template_has_candidates_or_a_coded_reason():
    (offer,) = schedule_of(op.nn.softmax, (64, 256)).offers
    assert {each.template for each in offer.candidates} == {"row"}
    assert {name: reason.code for name, reason in offer.declined.items()} == {
        "tensor-attention": "not-attention",
        "attention": "not-attention",
        "tensor-contraction": "not-a-product",
        "contraction": "not-a-product",
        "tensor-stream": "not-a-product",
        "stream": "not-a-product",
        "scan": "no-scan",
        "transpose": "not-a-map",
        "map": "not-a-window",
        "lines": "not-a-map",
        "column": "reduces-contiguous-axis",
        "window": "no-sliding-window",
        "plain": "last-resort",
    }
    prices = [each.seconds for each in offer.candidates]
    assert prices == sorted(prices)


def test_kernels_of_one_structure_are_priced_once():
    first, second, wider = (schedule_of(op.exp, (n, 64)).offers[0] for n in (7, 7, 8))
    assert first is second and first is not wider
