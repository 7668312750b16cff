// CUDA's number types.
#pragma once
#include "floats.h"

typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;

#define CUDART_INF_F runner::Single(__builtin_inff())
#define CUDART_NAN_F runner::Single(__builtin_nanf(""))
#define CUDART_INF runner::Double(__builtin_inf())
#define CUDART_NAN runner::Double(__builtin_nan(""))

namespace runner {

template <class To, class From> To bit_cast(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// half and nv_bfloat16. Unlike _Float16, they round after every operation, as the device does.
template <int FractionBits> struct Float16 {
  unsigned short bits;

  Float16() = default;
  template <class T> Float16(T value) : bits(narrow<FractionBits>((double)value)) {}
  operator float() const { return widen<FractionBits>(bits); }
  template <class To, class = char[is_integer<To> ? 1 : -1]> explicit operator To() const {
    return saturated<To>((float)*this);
  }

  Float16 operator-() const { return -(float)*this; }
  Float16 operator+(Float16 other) const { return (float)*this + (float)other; }
  Float16 operator-(Float16 other) const { return (float)*this - (float)other; }
  Float16 operator*(Float16 other) const { return (float)*this * (float)other; }
  Float16 operator/(Float16 other) const { return (float)*this / (float)other; }
};

// `a / b` is compiled as `a / runner::no_trap / b`. An integer division by zero stops a CPU, but
// gives the device an undefined value, and TVM does hoist divisions out of their guards.
constexpr struct NoTrap {} no_trap;
template <class A> struct Dividend {
  A a;
  template <class B> auto operator/(B b) const {
    using Result = decltype(a / b);
    if constexpr (is_integer<Result>) {
      if (b == 0) return (Result)(poison * 0x0101010101010101ull);
      if ((Result)b < 0 && b == (B)-1) return -(Result)a;
    }
    return a / b;
  }
  template <class B> auto operator%(B b) const { return a - *this / b * b; }
};
template <class A> Dividend<A> operator/(A a, NoTrap) { return {a}; }

}  // namespace runner

using half = runner::Float16<10>;
using nv_bfloat16 = runner::Float16<7>;
using __half = half;
using __nv_bfloat16 = nv_bfloat16;
inline unsigned short __half_as_ushort(half x) { return x.bits; }
inline unsigned short __bfloat16_as_ushort(nv_bfloat16 x) { return x.bits; }

// Vectors have the device's alignment, to which runner::Pointer holds their accesses.
#define VECTORS(name, T)                                                                  \
  struct name##1 { T x; };                                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                      \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };           \
  inline name##1 make_##name##1(T x) { return {x}; }                                      \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                              \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define VECTORS_AND_TRIPLE(name, T) VECTORS(name, T)                                      \
  struct name##3 { T x, y, z; };                                                          \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }
VECTORS_AND_TRIPLE(char, signed char) VECTORS_AND_TRIPLE(uchar, unsigned char)
VECTORS_AND_TRIPLE(short, short) VECTORS_AND_TRIPLE(ushort, unsigned short)
VECTORS_AND_TRIPLE(int, int) VECTORS(uint, unsigned)
VECTORS_AND_TRIPLE(longlong, long long) VECTORS_AND_TRIPLE(ulonglong, unsigned long long)
VECTORS_AND_TRIPLE(float, runner::Single) VECTORS_AND_TRIPLE(double, runner::Double)
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
#undef VECTORS_AND_TRIPLE
#undef VECTORS

namespace runner {
template <class T> struct alignas(4) Pair {
  T x, y;
  Pair() = default;
  Pair(T x, T y) : x(x), y(y) {}
};
}  // namespace runner
using half2 = runner::Pair<half>;
using nv_bfloat162 = runner::Pair<nv_bfloat16>;
using __half2 = half2;
using __nv_bfloat162 = nv_bfloat162;
inline half2 make_half2(half x, half y) { return {x, y}; }
