"""Right kernels give the right values, and each planted fault is caught."""

import numpy as np
import pytest
import tvm
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from fusetir.testing import KernelFault, MissingTool, build_kernels, run_kernels
from tests.runners.support import (
    CUDA,
    OPENCL,
    double_kernel,
    emulate,
    host_loop,
    launch_kernel,
    module,
    only_written_barriers,
    ramp,
    reverse_kernel,
    row_max_kernel,
    symbolic_module,
)

ZERO = np.int32([0])


@pytest.mark.parametrize("scope", ["shared", "shared.dyn"])
def test_threads_meet_at_a_barrier(scope):
    with only_written_barriers():
        (result,) = run_kernels(module(reverse_kernel(scope=scope)), CUDA, [ramp(2, 64)])
    np.testing.assert_array_equal(result, ramp(2, 64)[:, ::-1])


def test_a_deleted_barrier_is_a_race():
    with only_written_barriers(), pytest.raises(KernelFault, match="reverse_kernel has a race: Y"):
        emulate(reverse_kernel(barrier=False), ramp(2, 64))


def test_a_barrier_that_some_threads_miss():
    with only_written_barriers(), pytest.raises(KernelFault, match="divergent barrier"):
        emulate(reverse_kernel(threads_at_barrier=40), ramp(2, 64))


def test_blocks_that_write_one_element_race():
    @T.prim_func(s_tir=True)
    def last(X: T.Buffer((4,), "float32"), Y: T.Buffer((1,), "float32")):
        for block in T.thread_binding(4, "blockIdx.x"):
            Y[0] = X[block]

    with pytest.raises(KernelFault, match="last_kernel has a race"):
        emulate(last, ramp(4))


def test_a_right_guard_passes():
    np.testing.assert_array_equal(emulate(double_kernel(), ramp(50)), 2 * ramp(50))


@pytest.mark.parametrize(("guard", "buffer"), [("reads", "X"), ("writes", "Y")])
def test_a_guard_widened_by_one_element(guard, buffer):
    message = rf"double_kernel makes an out-of-bounds access: 4 bytes at byte 200 of {buffer}"
    with pytest.raises(KernelFault, match=message) as caught:
        emulate(double_kernel(**{guard: 51}), ramp(50))
    assert "thread (18, 0, 0) of block (1, 0, 0)" in str(caught.value)
    assert f"{buffer}_ptr[" in str(caught.value).splitlines()[1]


@pytest.mark.parametrize("scope", ["shared", "shared.dyn", "local"])
@pytest.mark.parametrize("index", [-1, 16, 2**30])
def test_an_index_outside_a_kernels_own_array(scope, index):
    with pytest.raises(KernelFault, match="out-of-bounds"):
        emulate(launch_kernel(floats=16, scope=scope), np.int32([index]))


def vector_copy_kernel(length, offset):
    @T.prim_func(s_tir=True)
    def copy(X: T.Buffer((length,), "float32"), Y: T.Buffer((8,), "float32")):
        shifted = T.decl_buffer((length - offset,), "float32", data=T.address_of(X[offset]))
        for thread in T.thread_binding(2, "threadIdx.x"):
            for lane in T.vectorized(4):
                Y[thread * 4 + lane] = shifted[thread * 4 + lane]

    return copy


def test_a_vector_must_be_aligned_and_end_within_its_buffer():
    np.testing.assert_array_equal(emulate(vector_copy_kernel(12, 4), ramp(12)), ramp(12)[4:])
    with pytest.raises(KernelFault, match="out-of-bounds access: 16 bytes at byte 16"):
        emulate(vector_copy_kernel(11, 4), ramp(11))
    with pytest.raises(KernelFault, match="misaligned access: 16 bytes"):
        emulate(vector_copy_kernel(12, 2), ramp(12))


def test_a_view_made_in_a_kernel_keeps_its_arrays_bounds():
    def copy_kernel(offset):
        @T.prim_func(s_tir=True)
        def copy(X: T.Buffer((9,), "float32"), Y: T.Buffer((8,), "float32")):
            for thread in T.thread_binding(8, "threadIdx.x"):
                shifted = T.decl_buffer((8,), "float32", data=T.address_of(X[offset]))
                Y[thread] = shifted[thread]

        return copy

    np.testing.assert_array_equal(emulate(copy_kernel(1), ramp(9)), ramp(9)[1:])
    with pytest.raises(KernelFault, match="at byte 36 of X_ptr"):
        emulate(copy_kernel(2), ramp(9))


def test_a_wrong_init_gives_wrong_values():
    x = -1 - ramp(4, 8)
    np.testing.assert_array_equal(emulate(row_max_kernel(), x), x.max(1))
    np.testing.assert_array_equal(emulate(row_max_kernel(start=0), x), np.zeros(4))


def test_a_missing_init_is_caught_though_max_drops_a_nan():
    with pytest.raises(KernelFault, match=r"row_max_kernel .* uninitialised"):
        emulate(row_max_kernel(init=False), ramp(4, 8))


def test_an_unwritten_output():
    with pytest.raises(KernelFault, match="row_max_kernel leaves part of Y_ptr unwritten"):
        emulate(row_max_kernel(rows=3), ramp(4, 8))


@pytest.mark.parametrize("scope", ["shared", "shared.dyn"])
def test_a_block_does_not_inherit_shared_memory(scope):
    @T.prim_func(s_tir=True)
    def inherit(X: T.Buffer((1,), "float32"), Y: T.Buffer((3,), "float32")):
        for block in T.thread_binding(3, "blockIdx.x"):
            tile = T.alloc_buffer((1,), "float32", scope=scope)
            if block != 1:
                tile[0] = X[0]
            Y[block] = tile[0]

    with pytest.raises(KernelFault, match="uninitialised"):
        emulate(inherit, ramp(1))


def test_a_prim_funcs_own_scratch_is_poisoned():
    def stages_kernel(written):
        @T.prim_func(s_tir=True)
        def stages(X: T.Buffer((512,), "float32"), Y: T.Buffer((512,), "float32")):
            scratch = T.alloc_buffer((512,), "float32")
            for i in T.thread_binding(written, "blockIdx.x"):
                scratch[i] = X[i]
            for i in T.thread_binding(512, "blockIdx.x"):
                Y[i] = scratch[511 - i]

        return stages

    np.testing.assert_array_equal(emulate(stages_kernel(512), ramp(512)), ramp(512)[::-1])
    with pytest.raises(KernelFault, match="stages_kernel leaves part of scratch"):
        emulate(stages_kernel(511), ramp(512))


@pytest.mark.parametrize(
    ("allowed", "refused", "message"),
    [
        ({"grid_y": 65535}, {"grid_y": 65536}, "65536 blocks along y"),
        ({"threads": 1024}, {"threads": 1025}, "1025 threads in a block"),
        ({"floats": 12288}, {"floats": 12289}, "49156 bytes of static shared memory"),
    ],
)
def test_launch_limits(allowed, refused, message):
    assert emulate(launch_kernel(**allowed), ZERO) == 1
    with pytest.raises(KernelFault, match=f"launch_kernel asks for {message}"):
        emulate(launch_kernel(**refused), ZERO)


def test_a_local_array_that_the_device_has_no_room_for():
    with pytest.raises(KernelFault, match=r"launch_kernel: .*512 KiB of local memory"):
        emulate(launch_kernel(floats=2**17 + 1, scope="local"), ZERO)


def test_limits_are_the_targets():
    small = {"kind": "cuda", "arch": "sm_80", "max_num_threads": 128}
    with pytest.raises(KernelFault, match="the limit is 128"):
        build_kernels(module(launch_kernel(threads=256)), small, use_gpu=False)([ZERO])
    roomy = {"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 96 * 1024}
    dynamic, static = (
        module(launch_kernel(floats=16384, scope=scope)) for scope in ("shared.dyn", "shared")
    )
    assert build_kernels(dynamic, roomy, use_gpu=False)([ZERO]) == [1]
    with pytest.raises(KernelFault, match="static shared memory"):
        build_kernels(static, roomy, use_gpu=False)([ZERO])


def test_a_scalar_argument_of_a_type_that_cannot_be_passed():
    def scaling(dtype):
        @I.ir_module
        class Module:
            @T.prim_func(private=True, s_tir=True)
            def scale(X: T.Buffer((4,), "int32"), by: T.int64, Y: T.Buffer((4,), "int32")):
                factor = T.bind(T.Cast(dtype, by))
                for i in T.thread_binding(4, "threadIdx.x"):
                    Y[i] = X[i] * T.Cast("int32", factor)

            @R.function
            def main(x: R.Tensor((4,), "int32"), by: R.Prim("int64")):
                return R.call_tir(Module.scale, (x, by), R.Tensor((4,), "int32"))

        return build_kernels(Module, CUDA, use_gpu=False)

    args = [ramp(4, dtype="int32"), np.int64(3)]
    assert scaling("float32")(args)[0].tolist() == [0, 3, 6, 9]
    with pytest.raises(KernelFault, match=r"scale_kernel takes \w+ as float16"):
        scaling("float16")(args)


def test_a_host_loop_over_device_memory():
    with pytest.raises(KernelFault, match="host_loop accesses Y, which is in device memory"):
        emulate(host_loop, ramp(4))


def test_one_build_serves_every_size_and_dividing_by_zero_does_not_trap():
    run = build_kernels(symbolic_module(guarded=True), CUDA)
    # The last is large enough to be compiled again, with optimisation.
    for rows, columns in [(3, 0), (0, 3), (1, 1), (7, 13), (401, 401)]:
        x = ramp(rows, columns, dtype="int64")
        np.testing.assert_array_equal(run([x])[0], x + np.arange(rows)[:, None])


def test_an_extent_of_zero_still_launches_a_block():
    run = build_kernels(symbolic_module(guarded=False), CUDA, use_gpu=False)
    with pytest.raises(KernelFault, match="which has 0"):
        run([ramp(0, 32, dtype="int64")])
    assert run([ramp(1, 32, dtype="int64")])[0].tolist() == [list(range(32))]


def test_aliased_arguments_share_their_memory():
    @I.ir_module
    class Module:
        @T.prim_func(private=True, s_tir=True)
        def accumulate(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32")):
            for _ in T.thread_binding(1, "threadIdx.x"):
                for i in range(3):
                    A[i + 1] = A[i + 1] + B[i]

        @R.function
        def main(x: R.Tensor((4,), "int32")):
            return R.call_tir_inplace(Module.accumulate, (x, x), [0], R.Tensor((4,), "int32"))

    x = np.ones(4, "int32")
    assert build_kernels(Module, CUDA, use_gpu=False)([x])[0].tolist() == [1, 2, 3, 4]
    assert x.tolist() == [1, 1, 1, 1]


def test_a_hang_is_a_fault():
    @T.prim_func(s_tir=True)
    def spin(X: T.Buffer((1,), "int32"), Y: T.Buffer((1,), "int32")):
        for _ in T.thread_binding(1, "threadIdx.x"):
            while X[0] == 0:
                Y[0] = 1

    with pytest.raises(KernelFault, match=r"spin_kernel did not finish in 0\.2 s"):
        emulate(spin, ZERO, timeout=0.2)


def calling(function):
    @T.prim_func(s_tir=True)
    def call(X: T.Buffer((1,), "int32"), Y: T.Buffer((1,), "int32")):
        for _ in T.thread_binding(1, "threadIdx.x"):
            T.call_extern("int32", function)

    return call


def test_a_crash_is_a_fault():
    with pytest.raises(KernelFault, match="call_kernel crashed"):
        emulate(calling("__builtin_trap"), ZERO)


def test_an_unknown_function_is_named_with_its_kernel():
    with pytest.raises(KernelFault, match=r"g\+\+ rejects call_kernel: .*no_such_function"):
        emulate(calling("no_such_function"), ZERO)


def test_a_module_with_no_kernels():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor((4,), "float32")):
            return x

    np.testing.assert_array_equal(run_kernels(Module, CUDA, [ramp(4)]), [ramp(4)])


def test_the_module_is_not_edited():
    mod = module(double_kernel())
    before = tvm.ir.save_json(mod)
    run_kernels(mod, CUDA, [ramp(50)])
    assert tvm.ir.save_json(mod) == before


def test_a_target_of_another_kind_is_refused():
    with pytest.raises(ValueError, match="must be of kind cuda or webgpu, not opencl"):
        run_kernels(module(double_kernel()), OPENCL, [ramp(50)])


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingTool, match=r"apt install g\+\+"):
        emulate(double_kernel(), ramp(50))
