"""A decoder with TVM's own paged cache, from end to end."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import tirx
from tvm_ffi import Shape

import fusetir
from fusetir.runners import vm
from fusetir.runners.emulator import Emulator
from fusetir.runners.host import HostProgram
from fusetir.runners.kernels import FORWARDS
from fusetir.runners.lowering import lower
from tests.explanation.support import threads_in, threads_of
from tests.gpu.support import H100, assert_close
from tests.language_models.support import DTYPE, PROMPT, decoder, weights_for

pytestmark = pytest.mark.filterwarnings("error:.*one GPU thread")

WIDTH, PACKINGS = 128, ("q4", "int8", "q4kn")
UNUSED = ("sliding", "tree", "prefill_paged", "copy", "mla", "debug", "merge")
"""Kernels of the cache that one short sequence never needs. They take long to compile."""
CPU = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})


def model(target):
    mod = decoder(WIDTH, PACKINGS, 1, target)
    for var, function in mod.functions.items():
        if any(word in var.name_hint for word in UNUSED):
            mod[var] = function.with_body(tirx.Evaluate(0)).with_attr("tirx.is_scheduled", True)
    return mod


@pytest.fixture(scope="module")
def for_the_gpu():
    mod = model(H100)
    return mod, lower(fusetir.optimize(H100)(mod), H100, ("cuda",))


def generate(machine, weights):
    cache = machine["create_cache"](*(Shape([n]) for n in (1, 64, 32, 16)))

    def tell(event, *args):
        tvm_ffi.get_global_func(f"vm.builtin.kv_state_{event}")(cache, *args)

    tell("add_sequence", 0)
    random, results = np.random.default_rng(1), []
    for entry, length in [("prefill", PROMPT), *[("decode", 1)] * 4]:
        x = random.standard_normal((1, length, WIDTH)).astype(DTYPE)
        tell("begin_forward", Shape([0]), Shape([length]))
        results += vm.call_in(machine, tvm.cpu(), entry, [x, cache, weights])
        tell("end_forward")
    return results


def test_prefill_and_decoding_give_the_results_of_the_cpu_build(for_the_gpu):
    mod, lowered = for_the_gpu
    weights, emulator = weights_for(mod), Emulator(lowered.source, 600)
    with HostProgram(lowered).started(lambda launch: emulator.execute(launch, FORWARDS)) as machine:
        actual = generate(machine, weights)
    built = tvm.compile(model(CPU), CPU, relax_pipeline="fusetir")
    expected = generate(vm.start(built, tvm.cpu()), weights)
    assert all(np.isfinite(each).all() for each in expected)
    assert_close(actual, expected)


def test_explain_lists_the_kernels_of_the_cache_and_what_it_trusts(for_the_gpu):
    mod, lowered = for_the_gpu
    explanation = fusetir.explain(mod, H100)
    launches = [each for f in explanation.functions for each in f.launches + f.variants]
    assert threads_of(launches) == threads_in(lowered.source)
    (append,) = (f for f in explanation.functions if f.name.endswith("append"))
    assert append.calls == 0 and append.launches[0].name in str(explanation)
    assert append.launches[0].name in [n.subject for n in explanation.notes if n.kind == "trusted"]


@pytest.mark.parametrize("packing", ["q4", "q4kn", "int8"])
def test_a_layer_decodes_in_seven_launches_besides_the_caches(packing):
    explanation = fusetir.explain(decoder(4096, [packing], 2, H100, ["decode"]), H100)
    assert explanation.after.kernels <= 2 * 7
