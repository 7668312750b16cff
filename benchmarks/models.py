"""What it costs to build whole models for an H100, and how many kernels they then launch.

    python -m benchmarks.models [--chart FILE] [--nvcc] GRAPH.json.xz...
    python -m benchmarks.models --scaling

Times are CPU seconds. Each model is built in a process of its own, for its peak memory.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

import fusetir
from benchmarks.building import TARGET, build_with_stock, launches
from benchmarks.chart import draw_bars
from benchmarks.graphs import graph_name, load_graph
from fusetir.passes.pipelines import Phase, run_phases
from fusetir.testing import compile_kernels


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*args), time.process_time() - start


def measure(path: Path, with_nvcc: bool) -> dict[str, float]:
    source = load_graph(path)
    seconds = {}
    with TARGET:
        mod, seconds["legalize"] = timed(lambda: run_phases(source, TARGET, last=Phase.LOWERING))
        for each in fusetir.GroupOps(), fusetir.FuseTIRPlus(), fusetir.ScheduleGPU():
            mod, seconds[each.info.name] = timed(each, mod)
    _, seconds["lower"] = timed(lambda: tvm.compile(mod, TARGET, relax_pipeline="default_build"))
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    stock, stock_seconds = timed(build_with_stock, source)
    # The source has every variant of a kernel, and a call launches only one of them.
    row = {"stock TVM": launches(stock), "fusetir": fusetir.explain(source, TARGET).after.kernels}
    print(
        f"{graph_name(path):14} launches {row['stock TVM']} -> {row['fusetir']};",
        f"built in {sum(seconds.values()):.1f} s (stock {stock_seconds:.1f}), {mebibytes:.0f} MiB;",
        ", ".join(f"{name} {each:.2f}" for name, each in seconds.items()),
    )
    if with_nvcc:
        kernels = compile_kernels(mod, TARGET)
        with_cores = sum("HMMA" in (kernel.sass or "") for kernel in kernels)
        spilling = [kernel.name for kernel in kernels if kernel.stack_bytes]
        print(f"{'':14} {len(kernels)} kernels, {with_cores} on tensor cores; spilling: {spilling}")
    return dict(row)


def residual_blocks(count: int) -> tvm.IRModule:
    """A legalized chain of normalised, gated residual blocks, of ten calls each."""
    op, builder = relax.op, relax.BlockBuilder()
    x = first = relax.Var("x", relax.TensorType((512, 512), "float16"))
    weight = relax.Var("weight", x.ty)
    with builder.function("main", [first, weight]):
        with builder.dataflow():
            for _ in range(count):
                normal = x * op.rsqrt(op.mean(x * x, [1], keepdims=True))
                hidden = builder.emit(op.matmul(normal, op.permute_dims(weight)))
                x = builder.emit(x + op.tanh(hidden * op.sigmoid(hidden)))
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return relax.transform.LegalizeOps()(builder.get())


def scaling() -> None:
    with TARGET:
        small, large = (timed(fusetir.GroupOps(), residual_blocks(n))[1] for n in (100, 1000))
    print(f"GroupOps: 1,000 calls {small:.1f} s, 10,000 calls {large:.1f} s: {large / small:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", nargs="*", type=Path, help="written by tvm.ir.save_json")
    parser.add_argument("--chart", type=Path, help="write a chart here; needs matplotlib")
    parser.add_argument("--nvcc", action="store_true", help="also compile the kernels")
    parser.add_argument("--scaling", action="store_true", help="time GroupOps on long graphs")
    options = parser.parse_args()
    if not options.graphs and not options.scaling:
        parser.error("give graphs, or --scaling")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = {graph_name(p): pool.apply(measure, (p, options.nvcc)) for p in options.graphs}
    if rows and options.chart:
        draw_bars(rows, "kernel launches in one call", options.chart)
    if options.scaling:
        scaling()


if __name__ == "__main__":
    main()
