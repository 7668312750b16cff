// The PTX instructions that translate.py turns `asm` statements into. Each is named after its
// mnemonic, and takes its operands in the order in which the instruction lists them.
#pragma once
#include "arrays.h"
#include "float8.h"

namespace runner {

struct alignas(16) Chunk {
  unsigned short halves[8];
};

template <int Size> struct alignas(Size) Piece {
  char bytes[Size];
};

// A 32-bit address in shared memory stands for the pointer that was last converted to one.
unsigned long shared_address(Pointer<char> pointer);
template <int Size> void start_copy(unsigned address, const Piece<Size>* source);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(unsigned* registers, unsigned address, bool transposed);

// The types of a product's operands. `first` is the element in the lowest bits of a register.
template <int FractionBits> struct HalfOperand {
  static constexpr int bits = 16;
  static float first(unsigned word) { return widen<FractionBits>(word); }
};
struct Tf32Operand {
  static constexpr int bits = 32;
  // The cores ignore the rest of the fraction, so a missing rounding shows.
  static float first(unsigned word) { return bit_cast<float>(word & 0xffffe000); }
};
// Widened to unsigned, in which sums wrap as the cores' do.
template <class Byte> struct ByteOperand {
  static constexpr int bits = 8;
  static unsigned first(unsigned word) { return (Byte)word; }
};
using F16 = HalfOperand<10>;
using Bf16 = HalfOperand<7>;
using S8 = ByteOperand<signed char>;
using U8 = ByteOperand<unsigned char>;

// One lane's share of a matrix product.
template <class Total> struct Fragments {
  unsigned left[4], right[2];
  Total totals[4];
};
template <class Left, class Right, class Total> void multiply(Fragments<Total>& mine);

namespace ptx {

template <int Size, class T> void cp_async(unsigned to, Pointer<T> from, int size, int bytes) {
  if (size != Size || (bytes != 0 && bytes != size)) __builtin_trap();
  start_copy<Size>(to, bytes ? from.template checked<Piece<Size>>(from.at, from.line) : nullptr);
}
template <class T> void cp_async_cg_shared_global(unsigned to, Pointer<T> from, int size, int bytes) {
  cp_async<16>(to, from, size, bytes);
}
template <class T> void cp_async_ca_shared_global(unsigned to, Pointer<T> from, int size, int bytes) {
  (size == 4 ? cp_async<4, T> : cp_async<8, T>)(to, from, size, bytes);
}
inline void cp_async_commit_group() { commit_copies(); }
inline void cp_async_wait_group(int pending) { wait_for_copies(pending); }

template <bool Transposed>
void ldmatrix(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned address) {
  unsigned loaded[4];
  load_matrices(loaded, address, Transposed);
  a = loaded[0], b = loaded[1], c = loaded[2], d = loaded[3];
}
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = ldmatrix<true>;

template <class Operand, class Total>
void mma(Total& d0, Total& d1, Total& d2, Total& d3, unsigned a0, unsigned a1, unsigned a2,
         unsigned a3, unsigned b0, unsigned b1, Single c0, Single c1, Single c2, Single c3) {
  Fragments<float> mine = {{a0, a1, a2, a3}, {b0, b1}, {c0.value, c1.value, c2.value, c3.value}};
  multiply<Operand, Operand>(mine);
  d0 = Single(mine.totals[0]), d1 = Single(mine.totals[1]);
  d2 = Single(mine.totals[2]), d3 = Single(mine.totals[3]);
}
#define mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 mma<runner::F16>
#define mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 mma<runner::Bf16>
#define mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32 mma<runner::Tf32Operand>

template <class Left, class Right>
void imma(int& d0, int& d1, int& d2, int& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
          unsigned b0, unsigned b1, unsigned c0, unsigned c1, unsigned c2, unsigned c3) {
  Fragments<unsigned> mine = {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
  multiply<Left, Right>(mine);
  d0 = mine.totals[0], d1 = mine.totals[1], d2 = mine.totals[2], d3 = mine.totals[3];
}
constexpr auto mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32 = imma<S8, S8>;
constexpr auto mma_sync_aligned_m16n8k32_row_col_s32_s8_u8_s32 = imma<S8, U8>;
constexpr auto mma_sync_aligned_m16n8k32_row_col_s32_u8_s8_s32 = imma<U8, S8>;
constexpr auto mma_sync_aligned_m16n8k32_row_col_s32_u8_u8_s32 = imma<U8, U8>;

inline void cvt_rn_tf32_f32(unsigned& result, unsigned bits) {
  bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  result = (is_nan ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
}

template <class Float8> void widen_pair(unsigned& result, unsigned short pair) {
  auto half = [](unsigned char code) -> unsigned { return narrow<10>((float)bit_cast<Float8>(code)); };
  result = half(pair) | half(pair >> 8) << 16;
}
constexpr auto cvt_rn_f16x2_e4m3x2 = widen_pair<__nv_fp8_e4m3>;
constexpr auto cvt_rn_f16x2_e5m2x2 = widen_pair<__nv_fp8_e5m2>;

template <int FractionBits> void cvt(unsigned& pair, Single high, Single low) {
  pair = (unsigned)narrow<FractionBits>(high.value) << 16 | narrow<FractionBits>(low.value);
}
constexpr auto cvt_rn_f16x2_f32 = cvt<10>;
constexpr auto cvt_rn_bf16x2_f32 = cvt<7>;

// A double holds the exact result, unless the addend is too far from the product to matter.
template <int FractionBits> void fma_pairs(unsigned& result, unsigned a, unsigned b, unsigned c) {
  auto half = [&](int at) -> unsigned {
    auto part = [&](unsigned pair) -> double { return widen<FractionBits>(pair >> at); };
    return narrow<FractionBits>(part(a) * part(b) + part(c));
  };
  result = half(0) | half(16) << 16;
}
constexpr auto fma_rn_f16x2 = fma_pairs<10>;
constexpr auto fma_rn_bf16x2 = fma_pairs<7>;

// Bit `4a + 2b + c` of the table is the result for those three bits.
inline void lop3_b32(unsigned& result, unsigned a, unsigned b, unsigned c, int table) {
  unsigned bits = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) bits |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  result = bits;
}

// Subnormals are kept, -0 is less than +0, and a NaN loses its payload.
template <bool Greater> void extremum(Single& result, Single x, Single y) {
  float a = x.value, b = y.value;
  bool a_is_greater = a == b ? __builtin_signbit(b) : a > b;
  result = a != a || b != b ? __builtin_nanf("") : a_is_greater == Greater ? a : b;
}
constexpr auto max_NaN_f32 = extremum<true>;
constexpr auto min_NaN_f32 = extremum<false>;

}  // namespace ptx
}  // namespace runner

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int n = 0; n < 4; n++) result |= (bytes >> (selector >> 4 * n & 7) * 8 & 0xff) << 8 * n;
  return result;
}

template <class T> unsigned long __cvta_generic_to_shared(runner::Pointer<T> pointer) {
  return runner::shared_address(runner::as<char>(pointer));
}
