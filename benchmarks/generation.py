"""Tokens a second from examples/generate.py on this CPU, beside PyTorch's and llama.cpp's.

pip install ".[torch]" transformers gguf
python -m benchmarks.generation [--threads N] [--llama-bench PATH]
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

TOKENS, ROUNDS = 64, 3


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.generation", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for every side")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program")
    options = parser.parse_args()
    if shutil.which(options.llama_bench) is None:
        parser.error(f"there is no {options.llama_bench}; conda-forge's llama.cpp has it")
    # Both libraries read these as they start.
    os.environ["TVM_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with TemporaryDirectory() as folder:
        sides = _sides(options.llama_bench, options.threads, Path(folder, "model.gguf"))
        rounds = [[measure() for measure in sides.values()] for _ in range(ROUNDS)]
    print("\n| | Tokens a second | Slowest | Fastest |\n|---|---|---|---|")
    for name, rates in zip(sides, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {statistics.median(rates):.1f} | {min(rates):.1f} | {max(rates):.1f} |")


def _sides(llama_bench: str, threads: int, file: Path) -> dict[str, Callable[[], float]]:
    from benchmarks.gguf_file import write_gguf
    from examples import generate

    llama, _, prompt = generate.load(generate.PROMPT)
    start = time.perf_counter()
    generator = generate.Generator(llama)
    print(f"Quantised and compiled in {time.perf_counter() - start:.0f} s", flush=True)

    def ours(count: int) -> list[int]:
        return list(itertools.islice(generator(prompt), count))

    if ours(TOKENS) != generate.in_pytorch(generate.with_quantised_weights(llama), prompt, TOKENS):
        raise SystemExit("fusetir's tokens differ from PyTorch's for the same weights")
    print(f"{TOKENS} tokens after a prompt of {len(prompt)} match PyTorch's", flush=True)
    write_gguf(llama, file)
    return {
        "fusetir, 4 bits": partial(_rate, ours),
        "llama.cpp, Q4_0": partial(_llama_cpp_rate, llama_bench, file, threads, len(prompt)),
        "PyTorch, float32": partial(_rate, partial(generate.in_pytorch, llama, prompt)),
    }


def _rate(generate: Callable[[int], list[int]]) -> float:
    """Less the time to the first token, so that the prompt does not count."""
    start = time.perf_counter()
    generate(1)
    middle = time.perf_counter()
    count = len(generate(1 + TOKENS)) - 1
    return count / (time.perf_counter() - middle - (middle - start))


def _llama_cpp_rate(program: str, file: Path, threads: int, depth: int) -> float:
    options: dict[str, Any] = {
        "model": file,
        "threads": threads,
        "n-gpu-layers": 0,
        "n-prompt": 0,
        "n-depth": depth,
        "n-gen": TOKENS,
        "repetitions": 1,
        "output": "json",
    }
    arguments = [text for name, value in options.items() for text in (f"--{name}", str(value))]
    (result,) = json.loads(subprocess.check_output([program, *arguments]))
    return result["avg_ts"]


if __name__ == "__main__":
    main()
