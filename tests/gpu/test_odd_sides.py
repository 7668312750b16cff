"""Memory-bound kernels whose lines do not start on a vector."""

import numpy as np
from tvm.relax import op

import fusetir
from fusetir.testing import build_kernels, compile_kernels
from tests.gpu.support import H100, assert_close, check, exact, inputs, module, softmax
from tests.gpu.test_candidates import half, schedule_of


def best(function, *specs):
    return schedule_of(function, *specs).offers[0].best


def test_an_odd_side_does_not_scatter_a_transpose():
    odd, even = (best(op.permute_dims, half(side, side)) for side in (4095, 4096))
    assert odd.seconds < 1.1 * even.seconds


def test_an_unaligned_row_is_read_by_single_elements():
    assert best(op.nn.softmax, half(4096, 197)).tile["lanes"] == 1


def test_a_long_unaligned_row_is_read_in_vectors():
    assert best(op.nn.log_softmax, (256, 50257)).tile["lanes"] == 4


def test_what_a_line_has_in_common_is_not_computed_for_each_element():
    chosen = best(lambda x, y: x * op.exp(op.tanh(y)), (4095, 4097), (4095, 1))
    assert (chosen.template, chosen.tile["lines"]) == ("lines", 1)


def test_a_row_of_symbolic_length_may_end_anywhere_in_a_turn():
    spec = "rows", "n"
    run = build_kernels(fusetir.optimize(H100)(module(op.nn.softmax, spec)), H100)
    for n in 1, 63, 255, 256, 257, 1024, 1300:
        args = inputs(spec, rows=5, n=n)
        assert_close(run(args), softmax(exact(args[0]), -1))


def test_a_column_whose_last_turn_is_ragged():
    used = check(lambda x: op.sum(x, [0]), lambda x: np.sum(x, 0), half(1001, 77))
    assert used[-1] == "column"


def test_an_unaligned_norm_stays_in_registers():
    specs = half(16383, 769), half(16383, 769), half(769), half(769)
    mod = module(lambda x, y, scale, shift: op.nn.layer_norm(x + y, scale, shift, [-1]), *specs)
    (kernel,) = compile_kernels(fusetir.optimize(H100)(mod), H100)
    assert kernel.stack_bytes == 0
