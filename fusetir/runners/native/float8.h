// CUDA's floats of 8 bits. Their vectors can be moved, and not converted.
#pragma once
#include "numbers.h"

namespace runner {

// `Largest` is the code of the largest finite value, to which a conversion saturates.
template <int FractionBits, int Largest> struct Float8 {
  static constexpr int one = 1 << FractionBits, bias = (1 << (6 - FractionBits)) - 1;
  unsigned char __x;

  Float8() = default;
  template <class T> explicit Float8(T value) : __x(nearest((double)value)) {}
  explicit operator float() const { return (__x & 0x80 ? -1 : 1) * magnitude(__x & 0x7f); }
  explicit operator double() const { return (float)*this; }
  template <class To, class = char[is_integer<To> ? 1 : -1]> explicit operator To() const {
    return saturated<To>((float)*this);
  }

 private:
  static float magnitude(int code) {
    bool is_infinite = code == Largest + 1 && code % one == 0;
    if (code > Largest) return is_infinite ? __builtin_inff() : __builtin_nanf("");
    int exponent = code / one, significand = code % one + (exponent ? one : 0);
    int power = (exponent ? exponent : 1) - bias - FractionBits;
    return significand * bit_cast<float>((127 + power) << 23);
  }

  static unsigned char nearest(double value) {
    if (value != value) return 0x7f;
    double size = __builtin_fabs(value);
    int below = 0;
    while (below < Largest && magnitude(below + 1) <= size) ++below;
    double middle = (magnitude(below) + magnitude(below + 1)) / 2;
    bool rounds_up = below < Largest && (size > middle || (size == middle && below % 2));
    return (__builtin_signbit(value) ? 0x80 : 0) | (below + rounds_up);
  }
};

template <class Element, class Storage> struct Packed { Storage __x; };

}  // namespace runner

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8_e4m3 = runner::Float8<3, 0x7e>;
using __nv_fp8_e5m2 = runner::Float8<2, 0x7b>;
struct __nv_fp8_e8m0 {
  unsigned char __x;
  explicit operator double() const { return __x == 0xff ? __builtin_nan("") : __builtin_ldexp(1, __x - 127); }
};

#define VECTORS(format)                                                          \
  using __nv_fp8x2_##format = runner::Packed<__nv_fp8_##format, unsigned short>; \
  using __nv_fp8x4_##format = runner::Packed<__nv_fp8_##format, unsigned>;
VECTORS(e4m3) VECTORS(e5m2) VECTORS(e8m0)
#undef VECTORS
