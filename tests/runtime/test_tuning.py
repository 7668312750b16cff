"""The tuner's decisions and its cache. Times are given to it, so that no test depends on one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tvm.relax import op

import fusetir
from fusetir.backends.choice import backend_for
from fusetir.backends.cpu.templates.row import Row
from fusetir.backends.measurements import Measurement, Measurements
from fusetir.passes.scheduling.module import plan_module
from fusetir.passes.stages import Stages
from fusetir.runtime.timing import Timing
from fusetir.runtime.tuning import trials, tuner
from fusetir.targets import this_cpu
from tests.gpu.support import assert_close, inputs, module, softmax

SPEC = 8, 4096
MODEL, (X,) = module(op.nn.softmax, SPEC), inputs(SPEC)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSETIR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def clock(monkeypatch):
    """The median seconds of each job by its name; 1 for the others. All have a spread of 2%."""
    seconds = {"after": 0.5}

    def time_jobs(jobs, _budget):
        medians = {name: seconds.get(name, 1.0) for name in jobs}
        return {name: Timing(m, 0.99 * m, 1.01 * m, 9) for name, m in medians.items()}

    for each in trials, tuner:
        monkeypatch.setattr(each, "time_jobs", time_jobs)
    return seconds


def schedule():
    (only,) = plan_module(Stages(MODEL, this_cpu()).fusion[0], backend_for(this_cpu())).values()
    return only


def ranking():
    return [str(each) for each in schedule().offers[0].candidates]


def tune(seconds=60):
    return tuner.tune(MODEL, this_cpu(), "main", [X], seconds, lambda *_: None)


def test_compile_times_candidates_and_stays_right(cache):
    assert_close([fusetir.compile(MODEL, tune=True)(X)], softmax(np.float64(X), -1))
    (record,) = (json.loads(path.read_text()) for path in cache.glob("tuning-1/*/*.json"))
    assert record["version"] == 1 and record["best"] in record["seconds"]
    assert len(record["seconds"]) > 1


def test_only_the_variant_that_the_operands_reach_is_tuned():
    specs = ("rows", 256), (256, 128), ("rows", 128)
    fused, _ = Stages(module(op.matmul, *specs[:2]), this_cpu()).fusion
    (only,) = plan_module(fused, backend_for(this_cpu())).values()
    steps = range(len(only.variants))
    for rows, step in (1, 0), (100, steps[-1]):
        operands = inputs(*specs, rows=rows)
        assert [n for n in steps if trials.Trial("f", only, n, operands).is_reached] == [step]
    assert len(steps) > 1


def test_a_clear_winner_is_used_from_then_on_and_wherever_the_cache_goes(clock, cache, monkeypatch):
    default, second, *_ = ranking()
    clock[second] = 0.8
    assert [(each.default, each.best) for each in tune().kernels] == [(default, second)]
    assert (tune().known, ranking()[0]) == (1, second)
    monkeypatch.setenv("FUSETIR_CACHE_DIR", str(elsewhere := cache.with_name("elsewhere")))
    assert ranking()[0] == default
    shutil.copytree(cache, elsewhere, dirs_exist_ok=True)
    assert ranking()[0] == second


@pytest.mark.parametrize(("kernel", "model"), [(0.99, 0.5), (0.8, 1.1)], ids=["noise", "slower"])
def test_the_default_stays_unless_the_kernel_and_the_model_both_gain(clock, kernel, model):
    default, second, *_ = ranking()
    clock.update({second: kernel, "after": model})
    assert [each.best for each in tune().kernels] == [default] == ranking()[:1]


def test_a_fast_candidate_with_wrong_values_is_not_trusted(clock, monkeypatch):
    default, second, *_ = schedule().offers[0].candidates
    clock[str(second)], write = 0.1, Row.write
    monkeypatch.setattr(Row, "write", lambda *args: args[2] == second.tile or write(*args))
    with pytest.warns(RuntimeWarning, match="its values differ"):
        (kernel,) = tune().kernels
    assert (kernel.best, kernel.wrong) == (str(default), (str(second),))


def test_with_no_time_all_is_left_for_another_run():
    result = tune(0)
    assert (result.kernels, result.left) == ((), 1)


@pytest.mark.parametrize(
    "damage", [b"", b'{"version": 1, "be', b"\xff\xfe", b"[]", b'{"version": 2}']
)
def test_a_damaged_file_gets_a_warning_and_is_kept(cache, damage):
    kernel, measurements = schedule().partition.steps[0], backend_for(this_cpu()).measurements
    measurements.write(kernel, good := Measurement(ranking()[1], {}))
    (path,) = cache.glob("tuning-1/*/*.json")
    path.write_bytes(damage)
    with pytest.warns(RuntimeWarning, match=f"{path.name} is ignored, as it is damaged"):
        assert measurements.read(kernel) is None
    measurements.write(kernel, good)
    assert (measurements.read(kernel), path.with_suffix(".damaged").read_bytes()) == (good, damage)


def test_a_reader_among_writers_sees_only_whole_records():
    kernel = schedule().partition.steps[0]
    records = [Measurement(name, {name * 999: 1.0}) for name in "ab"]

    def write_and_read(record):
        Measurements("device").write(kernel, record)
        return Measurements("device").read(kernel)

    with ThreadPoolExecutor(4) as pool:
        assert all(each in records for each in pool.map(write_and_read, records * 100))


def test_a_budget_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="give True, False or a number of seconds"):
        fusetir.compile(MODEL, tune="yes")
