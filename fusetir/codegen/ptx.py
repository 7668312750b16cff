"""The instructions of sm_80 and later that TIR cannot express, as small CUDA functions.

Each takes an array and an offset, not an element's address, so that TVM keeps the array whole.
TVM may declare shared or scratch memory as vectors, so offsets into it are applied after a cast.
"""

from __future__ import annotations

from fusetir.codegen.code import Code
from fusetir.ir.dtypes import bytes_of, is_float
from fusetir.ir.values import Const, Load, Value, apply

_PTX_TYPES = {
    "float32": "tf32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
}
_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}
COPY_SIZES = (4, 8, 16)
"""The bytes that one `copy_async` can move. Both of its addresses must be multiples of them."""
MULTIPLIED_BYTES = 32
"""Of each row of the left operand and each column of the right one, in one `multiply`."""

_COPY = """
template <class To, class From, class Offset>
__device__ __forceinline__ void NAME(To&& to, int i, From&& from, Offset j, bool exists) {
  unsigned address = __cvta_generic_to_shared((ELEMENT*)to + i);
  auto source = (ELEMENT*)from + (exists ? j : 0);
  int bytes = exists ? SIZE : 0;
  asm volatile("cp.async.CACHE.shared.global [%0], [%1], SIZE, %2;"
               : : "r"(address), "l"(source), "r"(bytes) : "memory");
}
"""
_WITHOUT_OPERANDS = """
__device__ __forceinline__ void NAME() { asm volatile("INSTRUCTION;" : : : "memory"); }
"""
_LOAD_MATRICES = """
template <class To, class From>
__device__ __forceinline__ void NAME(To&& to, int i, From&& from, int j) {
  unsigned address = __cvta_generic_to_shared((ELEMENT*)from + j);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4LAYOUT.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[i]), "=r"(to[i + 1]), "=r"(to[i + 2]), "=r"(to[i + 3])
               : "r"(address) : "memory");
}
"""
_MULTIPLY = """
template <class C, class A, class B>
__device__ __forceinline__ void NAME(C&& c, int u, C&&, int l, A&& a, int i, B&& b, int j) {
  asm volatile("mma.sync.aligned.m16n8kDEPTH.row.col.TYPES "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[u]), "+f"(c[u + 1]), "+f"(c[l]), "+f"(c[l + 1])
               : "r"(a[i]), "r"(a[i + 1]), "r"(a[i + 2]), "r"(a[i + 3]), "r"(b[j]), "r"(b[j + 1]));
}
"""
_PACK = """
template <class To, class From>
__device__ __forceinline__ void NAME(To&& to, int i, From&& from, int j) {
  asm volatile("cvt.rn.TYPEx2.f32 %0, %1, %2;" : "=r"(to[i]) : "f"(from[j + 1]), "f"(from[j]));
}
"""
_ROUND_TO_TF32 = """
__device__ __forceinline__ unsigned NAME(unsigned bits) {
  unsigned result;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(result) : "r"(bits));
  return result;
}
"""
_WIDEN_PAIR = """
__device__ __forceinline__ unsigned NAME(unsigned bits, int shift) {
  unsigned result;
  unsigned short pair = bits >> shift;
  asm("cvt.rn.f16x2.TYPEx2 %0, %1;" : "=r"(result) : "h"(pair));
  return result;
}
"""
_OF_THREE = """
__device__ __forceinline__ unsigned NAME(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("INSTRUCTION;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
"""


def copy_async(code: Code, target: Load, source: Load, size: int, exists: Value) -> None:
    """Start to copy `size` bytes from global to shared memory, or zeros unless `exists`."""
    # Only the widest copy may pass the first-level cache by.
    cache = "cg" if size == max(COPY_SIZES) else "ca"
    text = _COPY.replace("SIZE", str(size)).replace("CACHE", cache)
    name = f"fusetir_copy_async_{size}"
    code.call(*_for_elements_of(target, name, text), [target, source], [exists])


def commit_copies(code: Code) -> None:
    """End a batch of copies."""
    code.call("fusetir_commit", _WITHOUT_OPERANDS.replace("INSTRUCTION", "cp.async.commit_group"))


def wait_for_copies(code: Code, pending: int) -> None:
    """Wait until at most the last `pending` of this thread's batches are unfinished."""
    source = _WITHOUT_OPERANDS.replace("INSTRUCTION", f"cp.async.wait_group {pending}")
    code.call(f"fusetir_wait_{pending}", source)


def load_matrices(code: Code, registers: Load, line: Load, *, transposed: bool) -> None:
    """Load four 8x8 matrices of 16-bit words. Lane `l` gives line `l % 8` of matrix `l // 8`."""
    name, layout = ("_transposed", ".trans") if transposed else ("", "")
    source = _LOAD_MATRICES.replace("LAYOUT", layout)
    code.call(*_for_elements_of(line, f"fusetir_load_matrices{name}", source), [registers, line])


def multiply(
    code: Code, dtype: str, upper: Load, lower: Load, left: Load, right: Load, right_dtype: str = ""
) -> None:
    """Add a product of 16 rows by 8 columns to a warp's totals, which are float32 or int32.

    Float32 operands must have been rounded to TF32. Only integers may have two types.

    Lane `l` holds columns `l % 4 * 2` and the next: of row `l // 4` from `upper` on, and of the row
    8 below that from `lower` on.
    """
    dtypes, total = (dtype, right_dtype or dtype), "f32" if is_float(dtype) else "s32"
    source = _MULTIPLY if is_float(dtype) else _MULTIPLY.replace('"+f"', '"+r"')
    source = source.replace("DEPTH", str(MULTIPLIED_BYTES // bytes_of(dtype)))
    source = source.replace("TYPES", ".".join([total, *(_PTX_TYPES[t] for t in dtypes), total]))
    name = "_".join(["fusetir_multiply", *dict.fromkeys(dtypes)])
    code.call(name, source, [upper, lower, left, right])


def pack(code: Code, dtype: str, register: Load, pair: Load) -> None:
    """Round two neighbouring floats into one register, the first into its low half."""
    code.call(f"fusetir_pack_{dtype}", _PACK.replace("TYPE", _PTX_TYPES[dtype]), [register, pair])


def round_to_tf32(bits: Value) -> Value:
    """From the bits of a float32. It needs sm_90."""
    return _function("fusetir_round_to_tf32", _ROUND_TO_TF32, bits)


def widen_pair(dtype: str, register: Value, half: int) -> Value:
    """The two 8-bit floats in one half of a register, as float16. It needs sm_89."""
    source = _WIDEN_PAIR.replace("TYPE", _PTX_TYPES[dtype])
    return _function(f"fusetir_widen_{dtype}", source, register, Const(16 * half, "int32"))


def multiply_add_pairs(dtype: str, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` with one rounding, in each half of three registers."""
    name = f"fusetir_multiply_add_{dtype}"
    return _of_three(name, f"fma.rn.{_PTX_TYPES[dtype]}x2 %0, %1, %2, %3", a, b, c)


def mask_and_flip(value: Value, mask: Value, flipped: Value) -> Value:
    """`value & mask ^ flipped`, of which ptxas would make two instructions for two constants."""
    table = 0xF0 & 0xCC ^ 0xAA
    instruction = f"lop3.b32 %0, %1, %2, %3, {table}"
    return _of_three("fusetir_mask_and_flip", instruction, value, mask, flipped)


def permute_bytes(low: Value, high: Value, selector: Value) -> Value:
    """Four of the eight bytes of two registers. Each hexadecimal digit of `selector` picks one."""
    name = Const("__byte_perm", "str")
    return apply("tirx.call_pure_extern", name, low, high, selector, dtype="uint32")


def _of_three(name: str, instruction: str, *registers: Value) -> Value:
    return _function(name, _OF_THREE.replace("INSTRUCTION", instruction), *registers)


def _function(name: str, source: str, *arguments: Value) -> Value:
    text = Const(source.replace("NAME", name), "str")
    return apply("tirx.cuda.func_call", Const(name, "str"), *arguments, text, dtype="uint32")


def _for_elements_of(shared: Load, name: str, source: str) -> tuple[str, str]:
    """The name and the source of a function that takes an offset into that array."""
    size = shared.tensor.itemsize
    return f"{name}_b{8 * size}", source.replace("ELEMENT", _ELEMENTS[size])
