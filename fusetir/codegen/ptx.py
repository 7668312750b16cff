"""The instructions of sm_80 and later that TIR cannot express, as small CUDA functions.

Each takes an array and an offset, not an element's address, so that TVM keeps the array whole.
TVM may declare a shared array as vectors, so offsets into one are applied after a cast.
"""

from __future__ import annotations

from fusetir.codegen.code import Code
from fusetir.ir.values import Const, Load, Value, apply

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}

_COPY = """
template <class To, class From, class Offset>
__device__ __forceinline__ void NAME(To&& to, int i, From&& from, Offset j, bool exists) {
  unsigned address = __cvta_generic_to_shared((unsigned short*)to + i);
  auto source = from + (exists ? j : 0);
  int bytes = exists ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               : : "r"(address), "l"(source), "r"(bytes) : "memory");
}
"""
_WITHOUT_OPERANDS = """
__device__ __forceinline__ void NAME() { asm volatile("INSTRUCTION;" : : : "memory"); }
"""
_LOAD_MATRICES = """
template <class To, class From>
__device__ __forceinline__ void NAME(To&& to, int i, From&& from, int j) {
  unsigned address = __cvta_generic_to_shared((unsigned short*)from + j);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4LAYOUT.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[i]), "=r"(to[i + 1]), "=r"(to[i + 2]), "=r"(to[i + 3])
               : "r"(address) : "memory");
}
"""
_MULTIPLY = """
template <class C, class A, class B>
__device__ __forceinline__ void NAME(C&& c, int u, C&&, int l, A&& a, int i, B&& b, int j) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 "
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
_OF_THREE = """
__device__ __forceinline__ unsigned NAME(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("INSTRUCTION;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
"""


def copy_async(code: Code, target: Load, source: Load, exists: Value) -> None:
    """Start to copy 16 bytes from global to shared memory, or zeros unless `exists`."""
    code.call("fusetir_copy_async", _COPY, [target, source], [exists])


def commit_copies(code: Code) -> None:
    """End a batch of copies."""
    code.call("fusetir_commit", _WITHOUT_OPERANDS.replace("INSTRUCTION", "cp.async.commit_group"))


def wait_for_copies(code: Code, pending: int) -> None:
    """Wait until at most the last `pending` of this thread's batches are unfinished."""
    source = _WITHOUT_OPERANDS.replace("INSTRUCTION", f"cp.async.wait_group {pending}")
    code.call(f"fusetir_wait_{pending}", source)


def load_matrices(code: Code, registers: Load, line: Load, *, transposed: bool) -> None:
    """Load four 8x8 matrices. Lane `l` gives line `l % 8` of matrix `l // 8`."""
    name, layout = ("_transposed", ".trans") if transposed else ("", "")
    source = _LOAD_MATRICES.replace("LAYOUT", layout)
    code.call(f"fusetir_load_matrices{name}", source, [registers, line])


def multiply(code: Code, dtype: str, upper: Load, lower: Load, left: Load, right: Load) -> None:
    """Add a 16x16 by 16x8 product to a warp's totals.

    Lane `l` holds columns `l % 4 * 2` and the next: of row `l // 4` from `upper` on, and of the row
    8 below that from `lower` on.
    """
    source = _MULTIPLY.replace("TYPE", _PTX_TYPES[dtype])
    code.call(f"fusetir_multiply_{dtype}", source, [upper, lower, left, right])


def pack(code: Code, dtype: str, register: Load, pair: Load) -> None:
    """Round two neighbouring floats into one register, the first into its low half."""
    code.call(f"fusetir_pack_{dtype}", _PACK.replace("TYPE", _PTX_TYPES[dtype]), [register, pair])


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
    source = Const(_OF_THREE.replace("NAME", name).replace("INSTRUCTION", instruction), "str")
    return apply("tirx.cuda.func_call", Const(name, "str"), *registers, source, dtype="uint32")
