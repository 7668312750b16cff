"""Each template's machine code for NEON gives the right values, under QEMU."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm_ffi import libinfo

from fusetir.backends.choice import backend_for
from fusetir.backends.schedule import write_function
from fusetir.testing import MissingTool
from tests.cpu.support import NEON
from tests.cpu.test_templates import KERNELS, schedule_of
from tests.gpu.support import assert_close, exact, inputs

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.parametrize("name", KERNELS)
def test_a_template_is_right_on_arm(name, tmp_path, monkeypatch):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        raise MissingTool(f"it needs {COMPILER} and {EMULATOR}")
    monkeypatch.chdir(tmp_path)
    function, reference, *specs = KERNELS[name]
    schedule = schedule_of(NEON, function, *specs)
    kernel = write_function(schedule, backend_for(NEON), takes_scratch=False)
    tvm.tirx.build(kernel.with_attr("global_symbol", "kernel"), NEON).write_to_file("kernel.o")
    headers = [f"-I{folder}" for folder in libinfo.include_paths()]
    # What is left unresolved only reports errors.
    linking = "-static", "-Wl,--unresolved-symbols=ignore-all", "-o", "caller"
    source = Path(__file__).with_name("caller.c")
    subprocess.run([COMPILER, *headers, source, "kernel.o", *linking], check=True)

    args = inputs(*specs)
    expected = np.asarray(reference(*map(exact, args)))
    result = np.full(expected.shape, np.nan, "float32")
    arrays = {f"{n}.bin": each for n, each in enumerate([*args, result])}
    for path, array in arrays.items():
        dtype, extents = tvm.DataType(str(array.dtype)), (*array.shape, 0, 0, 0, 0)[:4]
        header = np.int64([dtype.type_code, dtype.bits, array.ndim, *extents])
        Path(path).write_bytes(header.tobytes() + array.tobytes())
    output = subprocess.check_output([EMULATOR, "caller", *arrays])
    assert_close([np.frombuffer(output, "float32").reshape(expected.shape)], expected)
