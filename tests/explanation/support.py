import math
import re

from tvm.relax import op

from tests.gpu.support import module


def stack(layers=3, rows=256):
    """Layers of two matrix products with a residual, and a softmax at the end."""

    def model(x, up, down):
        for _ in range(layers):
            x = op.matmul(op.nn.relu(op.matmul(x, up)), down) + x
        return op.nn.softmax(x)

    return module(model, [rows, 512], [512, 1024], [1024, 512])


def threads_in(source):
    return {
        name: int(n) for n, name in re.findall(r"__launch_bounds__\((\d+)[^)]*\) (\w+)", source)
    }


def threads_of(launches):
    return {launch.name: math.prod(launch.threads) for launch in launches if launch.threads}
