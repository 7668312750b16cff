"""What the tensor cores need done to an operand's registers, between loading and multiplying.

Every type is loaded 32 bytes deep, and is laid out alike in its registers. TF32 is float32 in
shared memory, and is rounded here. An 8-bit float is widened to float16, which holds it exactly:
the instructions for those floats promise no precision for their sums, and keep 13 bits on sm_89.
"""

from __future__ import annotations

from fusetir.analysis.products import FLOAT8_TYPES
from fusetir.backends.gpu.device import Device
from fusetir.backends.gpu.machine import Work
from fusetir.codegen import ptx
from fusetir.codegen.code import Code
from fusetir.ir.index import Axis
from fusetir.ir.values import Tensor, Value, apply

ROUNDING_INSTRUCTIONS = 5
"""For one rounding to TF32, where it is done on the bits."""


def multiplied_as(dtype: str) -> str:
    return "float16" if dtype in FLOAT8_TYPES else dtype


def passes_over(dtype: str) -> int:
    """Multiplications that use up a fragment. Each takes its own part of every register."""
    return 2 if dtype in FLOAT8_TYPES else 1


def conversion_work(dtype: str, device: Device) -> Work:
    """For the four registers of one fragment, in all passes."""
    if dtype == "float32":
        return Work(4 if device.rounds_to_tf32 else 4 * ROUNDING_INSTRUCTIONS)
    return Work(4 * passes_over(dtype) if dtype in FLOAT8_TYPES else 0)


def rounded_to_tf32(device: Device, bits: Value) -> Value:
    """From the bits of a float32, those of its rounding."""
    if device.rounds_to_tf32:
        return ptx.round_to_tf32(bits)
    rounded = apply("tf32", apply("tirx.reinterpret", bits, dtype="float32"))
    return apply("tirx.reinterpret", rounded, dtype="uint32")


def converted(code: Code, device: Device, dtype: str, registers: Tensor, part: int = 0) -> Tensor:
    """The registers as `ptx.multiply` takes them in pass `part`."""
    each = Axis.fresh(registers.size)
    if dtype == "float32":
        value = rounded_to_tf32(device, registers[each])
    elif dtype in FLOAT8_TYPES:
        value = ptx.widen_pair(dtype, registers[each], part)
    else:
        return registers
    result = code.array("converted", "uint32", registers.size.typical)
    with code.unrolled(each):
        code.assign([(result[each], value)])
    return result
