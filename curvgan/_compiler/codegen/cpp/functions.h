// What generated loops call. The float functions have no branch and no call, so that they are vectorised, and each
// is right to within a few roundings. The double ones are C's own, which take one entry at a time.

#ifndef __clang__
// Our flags turn GCC's vectoriser off. It would also move work into the arms of a `?:`, and leave that loop scalar.
#pragma GCC optimize("tree-loop-vectorize", "no-tree-sink", "no-tree-pre", "no-trapping-math", "no-thread-jumps", "no-math-errno")
#ifdef __AVX512F__
// Our kernels use this width too. For Intel's processors, GCC would choose half of it.
#pragma GCC target("prefer-vector-width=512")
#endif
#endif
#include <stdint.h>
#include <time.h>

#define INLINE static inline __attribute__((always_inline))

// When profiling, `clock` points to where the time after each statement is stored. Otherwise it is null.
static __attribute__((noinline)) void lap(int64_t*& clock) {
  if (!clock) return;
  timespec now;
  timespec_get(&now, TIME_UTC);
  *clock++ = now.tv_sec * 1000000000LL + now.tv_nsec;
}

template <typename To, typename From> INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
INLINE float from_bits(uint32_t bits) { return same_bits<float>(bits); }
INLINE uint32_t bits_of(float x) { return same_bits<uint32_t>(x); }

// A bfloat16 is the upper half of a float, and is held in one while it is worked on. Ties go to the even neighbour.
INLINE float widened(uint16_t half) { return from_bits(uint32_t(half) << 16); }
INLINE uint16_t narrowed(float x) { return bits_of(x) >> 16; }
INLINE float rounded(float x) {
  const uint32_t bits = bits_of(x), nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return from_bits(x == x ? nearest : 0x7fc00000);
}

// Works like `?:`, but computes both sides. GCC does not vectorise a choice that is nested inside another.
template <typename T> INLINE T chosen(bool is_first, T first, T second) { return is_first ? first : second; }
// A tap that only pads a table must add nothing, even if its input is NaN.
template <typename T> INLINE T weighted(T weight, T x) { return chosen(weight != 0, weight * x, T(0)); }
template <typename T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <typename T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <typename T> INLINE T clamped(T x, T low, T high) { return smaller(larger(x, low), high); }

INLINE float polynomial(float, float last) { return last; }
template <typename... Rest>
INLINE float polynomial(float x, float first, Rest... rest) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return __builtin_fmaf(x, polynomial(x, rest...), first);
#else
  return x * polynomial(x, rest...) + first;
#endif
}

constexpr float Log2High = 0.693359375f, Log2Low = -2.12194440e-4f;  // These two add up to the logarithm of 2.

INLINE float power_of_two(int32_t n) { return from_bits(uint32_t(n + 127) << 23); }

// exp(x - n log 2) - 1, where that argument is small.
INLINE float exp_series(float x, float n) {
  const float r = (x - n * Log2High) - n * Log2Low;
  return r + r * r * polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
}

INLINE float exp_of(float x) {
  const float y = x > -104 ? (x < 89 ? x : 89) : -104, n = __builtin_rintf(y * 1.44269504f);
  const int32_t half = int32_t(n) >> 1;  // Scaling by two factors reaches both ends of the float range.
  const float result = (1 + exp_series(y, n)) * power_of_two(half) * power_of_two(int32_t(n) - half);
  return x == x ? result : x;
}

// The argument must not be positive.
INLINE float expm1_below(float x) {
  const float y = x > -20 ? x : -20, n = __builtin_rintf(y * 1.44269504f), power = power_of_two(int32_t(n));
  const float result = power * exp_series(y, n) + (power - 1);
  return x == x ? result : x;
}

INLINE float expm1_of(float x) {
  const float below = expm1_below(-__builtin_fabsf(x)), above = -below * exp_of(x);
  return x > 0 ? above : below;
}

INLINE float log_of(float x) {
  const bool is_tiny = x < 0x1p-126f;
  const uint32_t bits = bits_of(x * (is_tiny ? 0x1p24f : 1));
  const int32_t exponent = int32_t(bits - 0x3f3504f3) >> 23;  // This leaves a factor between sqrt(1/2) and sqrt(2).
  const float m = from_bits(bits - (uint32_t(exponent) << 23)), s = (m - 1) / (m + 1), n = exponent - (is_tiny ? 24 : 0);
  const float series = 2 * s + s * s * s * polynomial(s * s, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const float result = n * Log2High + (series + n * Log2Low);
  const float special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? result : special;
}

INLINE float log1p_of(float x) {
  const float sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log_of(sum) + (lost == lost ? lost : 0);
}

INLINE float tanh_of(float x) {
  const float e = expm1_below(-2 * __builtin_fabsf(x));
  return __builtin_copysignf(e / (e + 2), x);
}

// The polynomial is a fit of -log(1 - erf x) / x between 0 and 4.
INLINE float erf_of(float x) {
  const float size = smaller(__builtin_fabsf(x), 4.f);
  const float slope = polynomial(size, 1.12837917f, 0.636619382f, 0.10277783f, -0.019153062f, -1.60399262e-4f,
                                 1.66703049e-3f, -6.32838444e-4f, 1.17641702e-4f, -9.25631191e-6f);
  return __builtin_copysignf(expm1_below(-size * slope), x);
}

INLINE double modulo_two(double x) { return x - 2 * __builtin_rint(x / 2); }

// sin(x + pi shift). Each piece of 1 / pi has 28 bits, so its product with any float is exact.
INLINE float shifted_sine(double x, double shift) {
  const double turns = modulo_two(x * 0x1.45f306cp-2) + modulo_two(x * 0x1.c9c8828p-30) + modulo_two(x * 0x1.29fc274p-57) +
                       modulo_two(x * 0x1.7d1f534p-85) + modulo_two(x * 0x1.bb81b6cp-114) + x * 0x1.4acc9ep-144 +
                       x * 0x1.0e41078p-171 + shift;
  const double n = __builtin_rint(turns);
  const float r = (turns - n) * 3.141592653589793 * (1 - 2 * __builtin_fabs(modulo_two(n)));
  const float tail = polynomial(r * r, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880, -1.f / 39916800, 1 / 6227020800.f);
  return r + r * r * r * tail;
}

INLINE float sin_of(float x) { return shifted_sine(x, 0); }
INLINE float cos_of(float x) { return shifted_sine(x, 0.5); }
INLINE float sqrt_of(float x) { return __builtin_sqrtf(x); }

INLINE double exp_of(double x) { return __builtin_exp(x); }
INLINE double expm1_of(double x) { return __builtin_expm1(x); }
INLINE double expm1_below(double x) { return __builtin_expm1(x); }
INLINE double log_of(double x) { return __builtin_log(x); }
INLINE double log1p_of(double x) { return __builtin_log1p(x); }
INLINE double tanh_of(double x) { return __builtin_tanh(x); }
INLINE double erf_of(double x) { return __builtin_erf(x); }
INLINE double sin_of(double x) { return __builtin_sin(x); }
INLINE double cos_of(double x) { return __builtin_cos(x); }
INLINE double sqrt_of(double x) { return __builtin_sqrt(x); }

template <typename T> INLINE T sigmoid_of(T x) { return 1 / (1 + exp_of(-x)); }
template <typename T> INLINE T log_sigmoid_of(T x) { return smaller(x, T(0)) - log1p_of(exp_of(-larger(x, -x))); }
template <typename T> INLINE T elu_of(T x) { return expm1_below(smaller(x, T(0))); }

template <typename T> INLINE T silu_slope_of(T x) {
  const T gate = sigmoid_of(x);
  return gate * (1 + x * (1 - gate));
}

template <typename T> INLINE T mish_gate_of(T x) { return tanh_of(log1p_of(exp_of(x))); }
template <typename T> INLINE T mish_slope_of(T x) {
  const T gate = mish_gate_of(x);
  return gate + x * sigmoid_of(x) * (1 - gate * gate);
}

template <typename T> INLINE T gelu_gate_of(T x) { return (1 + erf_of(x * T(0.7071067811865476))) / 2; }
template <typename T> INLINE T gelu_slope_of(T x) { return gelu_gate_of(x) + x * exp_of(-x * x / 2) * T(0.3989422804014327); }

// GELU's approximation by a hyperbolic tangent.
constexpr double GeluScale = 0.7978845608028654, GeluCubic = 0.044715;
template <typename T> INLINE T gelu_tanh_gate_of(T x) { return (1 + tanh_of(T(GeluScale) * (x + T(GeluCubic) * x * x * x))) / 2; }
template <typename T> INLINE T gelu_tanh_slope_of(T x) {
  const T gate = gelu_tanh_gate_of(x);
  return gate + 2 * x * gate * (1 - gate) * T(GeluScale) * (1 + T(3 * GeluCubic) * x * x);
}

template <typename T> struct Pair { T real, imaginary; };

using Kernel = int64_t (*)(const int64_t*, void*, void*, void*, void*);
