"""Modules with objects of the runtime, collectives, packed weights, and kernels with variants."""

import math

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.relax import op

import fusetir
from fusetir.tools.verification.budget import Budget
from fusetir.tools.verification.reference import Reference
from fusetir.tools.verification.unfused import Conditions, Unfused
from tests.gpu.support import H100, module
from tests.verification.support import name_with, scaled, with_stores

SHARD = """
@I.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def append(pages: T.Buffer((4, 4, 8), "float32"), new: T.Buffer((12, 8), "float32"), slots: T.Buffer((12,), "int32")):
        for i, j in T.grid(12, 8):
            with T.sblock("append"):
                vi, vj = T.axis.remap("SS", [i, j])
                pages[slots[vi] // 4, slots[vi] % 4, vj] = new[vi, vj]

    @T.prim_func(s_tir=True)
    def clear(pages: T.Buffer((8,), "float32")):
        for i in T.thread_binding(8, thread="threadIdx.x"):
            pages[i] = T.float32(0)

    @R.function
    def create():
        return R.call_pure_packed("cache.create", Module.append, (Module.clear,), ty_args=R.Any)

    @R.function
    def main(x: R.Tensor((3, 8), "float32"), cache: R.Any):
        with R.dataflow():
            y = R.call_dps_packed("cache.attend", (cache, OPERANDS), R.Tensor((3, 4), "float32"))
            z = R.exp(R.ccl.allreduce(y, "sum"))
            R.output(z)
        return (z, cache)
"""  # noqa: E501


def shard(operands="R.sin(x), x"):
    return tvm.script.from_source(SHARD.replace("OPERANDS", operands))


def verify(mod, *args, **options):
    return fusetir.verify(mod, H100, *args, reproducer_dir=None, **options)


def test_a_shard_with_a_cache_passes_and_says_what_did_not_run():
    verdict = verify(shard(), [np.ones((3, 8), "float32"), None])
    assert verdict, str(verdict)
    assert {check.kernel for check in verdict.checks} == {"tir_sin", "tir_exp", "append", None}
    subjects = [entry.partition(":")[0] for entry in verdict.not_checked]
    assert subjects == ["cache.attend", "runtime.disco.allreduce", "clear"]


def test_a_wrong_operand_of_the_cache_is_found():
    verdict = verify(shard(), optimized=fusetir.optimize(H100)(shard("x, R.sin(x)")))
    assert (verdict.status, verdict.kernel) == ("mismatch", None)


def test_a_fault_in_a_kernel_that_only_the_cache_calls_is_found():
    faulty = with_stores(fusetir.optimize(H100)(shard()), "append", scaled(1.01))
    assert verify(shard(), optimized=faulty, entry="create").kernel == "append"


def test_each_weight_of_a_tuple_gets_values_that_suit_its_use():
    mod = tvm.script.from_source(
        """
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4, 512), "float32"), weights: R.Tuple(R.Tensor((512, 64), "uint32"), R.Tensor((512,), "int32"), R.Tensor((4, 64), "float32"), R.Tensor((16,), "float32"), R.Tensor((64, 64), "int8"), R.Tensor((64,), "float32"))):
        codes = R.bitwise_and(R.right_shift(weights[0], R.const(28, "uint32")), R.const(15, "uint32"))
        dense = R.take(weights[3], R.astype(codes, "int32"), 0) * R.take(weights[2], weights[1], 0)
        return R.matmul(R.matmul(x, dense), R.astype(weights[4], "float32")) * weights[5]
"""  # noqa: E501
    )
    reference = Reference.generate(Unfused(mod, "main", Conditions(Budget(math.inf), True)), {}, 0)
    words, groups, _, _, codes, _ = reference.inputs[1]
    assert len(np.unique(words >> 28)) == 16 and len(np.unique(codes)) == 256
    assert set(groups.tolist()) == {0, 1, 2, 3}
    assert 0.01 < reference.results[0].std() < 100


def test_a_fault_in_one_variant_is_found_and_no_size_exceeds_its_bound():
    def at_one_row(store):
        return tirx.IfThenElse(tirx.EQ(rows, tirx.const(1, "int64")), scaled(1.1)(store), store)

    mod = module(op.matmul, (("rows", 256), "float16"), ((256, 256), "float16"))
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"rows": 40})
    optimized = fusetir.optimize(H100)(mod)
    name = name_with(optimized, "matmul")
    rows = optimized[name].params[0].shape[0]
    verdict = verify(mod, optimized=with_stores(optimized, name, at_one_row))
    assert verdict.kernel == name and "rows = 1)" in verdict.message
    with pytest.raises(ValueError, match="rows is 41, and the function declares it at most 40"):
        verify(mod, sizes={"rows": 41})


def test_long_sizes_do_not_blow_up_a_table_that_is_only_gathered_from():
    mod = module(lambda pages, slots: op.take(pages, slots, 0), ("n", 2048), ((3,), "int32"))
    tried = {kind for check in verify(mod).checks for kind in check.inputs}
    assert {kind for kind in tried if kind.startswith("n =")} == {"n = 1030"}
