import gc
import os
import sys
from pathlib import Path

import pytest

from fusetir.compat.kernels import SUPPORTS_KERNELS
from fusetir.testing import MissingTool

NEED_KERNELS = [
    *("cpu", "explanation", "gpu", "grouping", "ir", "released", "runners", "runtime", "stand_in"),
    *("verification", "test_adoption.py", "test_architecture.py", "test_manual.py"),
    "test_stages.py",
]
collect_ignore = [] if SUPPORTS_KERNELS else NEED_KERNELS
# Or TVM would bind every worker, and the compilers that it starts, to the same cores.
os.environ["TVM_BIND_THREADS"] = "0"
# Planning makes many small nodes, and at Python's default the collector takes a twentieth of a run.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def _keep_out_of_the_users_cache(tmp_path_factory):
    os.environ["FUSETIR_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure(config):
    """Where bytecode is turned off, each worker and child would compile TVM and PyTorch again."""
    if hasattr(config, "cache") and os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(config.cache.mkdir("bytecode"))
        sys.dont_write_bytecode = False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """The slowest tests are neighbours, and by default one worker would be dealt them all."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.option.dist == "load" else None


def pytest_collection_modifyitems(config, items):
    """A test for another TVM release is deselected, so that a skip always means a missing tool."""
    others = {item for item in items if not all(m.args[0] for m in item.iter_markers("release"))}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def pytest_terminal_summary(terminalreporter):
    """CI runs the README's command with nothing optional, and then just these with everything."""
    if listing := os.environ.get("SKIPPED_TESTS"):
        skipped = {report.nodeid for report in terminalreporter.stats.get("skipped", ())}
        Path(listing).write_text("".join(f"{nodeid}\n" for nodeid in sorted(skipped)))


@pytest.hookimpl(wrapper=True)
def _skip_for_a_missing_tool():
    try:
        return (yield)
    except MissingTool as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


pytest_runtest_setup = pytest_runtest_call = _skip_for_a_missing_tool
