// SGD, RMSprop and Adam, as torch.optim defines them. A first pass only checks, so a failed update changes nothing.
#include <cmath>
#if defined(__AVX__)
#include <immintrin.h>
#endif

enum Kind { Sgd, RmsProp, Adam };

// One parameter. State that its method lacks is null.
struct Entry {
  Index size, start, group;  // `start` is its offset in the flat gradient.
  T* weight;
  T *mean, *square, *extra;  // `extra` is AMSGrad's largest square, or centred RMSprop's mean gradient.
  float* steps;
};

struct Group {
  double kind, rate, decay, is_decoupled, momentum, dampening, is_nesterov, beta, eps;
};

static INLINE T root(T value) { return std::sqrt(value); }
static INLINE Vector root(Vector value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return (Vector)_mm512_sqrt_ps((__m512)value);
  else return (Vector)_mm512_sqrt_pd((__m512d)value);
#elif defined(__AVX__)
  if constexpr (sizeof(T) == 4) return (Vector)_mm256_sqrt_ps((__m256)value);
  else return (Vector)_mm256_sqrt_pd((__m256d)value);
#else
  UNROLLED for (int lane = 0; lane < Lanes; lane++) value[lane] = std::sqrt(value[lane]);
  return value;
#endif
}

static INLINE T load(const T* place, T) { return *place; }
static INLINE Vector load(const T* place, Vector) { return load(place); }
static INLINE void store(T* place, T value) { *place = value; }

// Returns zero if all that it computes is finite, and else NaN.
template <typename Value, bool Writes>
static INLINE Value advance(const Entry e, const Group g, const T* gradient, Index begin, Index end) {
  const double steps = e.steps ? *e.steps + 1 : 1;
  const T rate = g.kind == Adam ? g.rate / (1 - std::pow(g.momentum, steps)) : g.rate;
  const T correction = g.kind == Adam ? std::sqrt(1 - std::pow(g.beta, steps)) : 1;
  const T decay = g.decay, momentum = g.momentum, beta = g.beta, eps = g.eps, shrink = 1 - g.rate * g.decay;
  const T new_share = 1 - g.momentum, new_square = 1 - g.beta, undamped = 1 - g.dampening;
  Value poison = {};
  for (Index i = begin; i < end; i += sizeof(Value) / sizeof(T)) {
    auto old = [&](const T* state) { return load(state + i, Value{}); };
    auto keep = [&](T* state, Value value) {
      if constexpr (Writes) store(state + i, value);
      else poison += value * 0;
      return value;
    };
    Value weight = old(e.weight), move = old(gradient + e.start);
    if (g.is_decoupled) weight *= shrink;
    else if (decay != 0) move += decay * weight;
    if (g.kind == Sgd) {
      if (e.mean) {
        const Value mean = keep(e.mean, momentum * old(e.mean) + undamped * move);
        move = g.is_nesterov ? move + momentum * mean : mean;
      }
    } else {
      Value square = keep(e.square, beta * old(e.square) + new_square * move * move);
      if (g.kind == Adam) {
        if (e.extra) square = keep(e.extra, square > old(e.extra) ? square : old(e.extra));
        move = keep(e.mean, momentum * old(e.mean) + new_share * move) / (root(square) / correction + eps);
      } else {
        if (e.extra) {
          const Value mean = keep(e.extra, beta * old(e.extra) + new_square * move);
          square -= mean * mean;
        }
        move /= root(square) + eps;
        if (e.mean) move = keep(e.mean, momentum * old(e.mean) + move);
      }
    }
    keep(e.weight, weight - rate * move);
  }
  return poison;
}

template <bool Writes>
static bool sweep(const Entry* entries, const Group* groups, const T* gradient, Index count, Index threads) {
  constexpr Index LeastShared = 1 << 15;
  T poison = 0;
  for (const Entry* e = entries; e != entries + count; e++) {
    const Index vectors = e->size / Lanes, teams = e->size < LeastShared ? 1 : threads;
    auto part = [&](Index team) {
      const Vector found = advance<Vector, Writes>(*e, groups[e->group], gradient, share(vectors, team, teams) * Lanes, share(vectors, team + 1, teams) * Lanes);
      T sum = 0;
      for (int lane = 0; lane < Lanes; lane++) sum += found[lane];
      return sum;
    };
    if (teams == 1) {
      poison += part(0);
    } else {
#pragma omp parallel for num_threads(teams) reduction(+ : poison)
      for (Index team = 0; team < teams; team++) poison += part(team);
    }
    poison += advance<T, Writes>(*e, groups[e->group], gradient, vectors * Lanes, e->size);
    if (Writes && e->steps) *e->steps += 1;
  }
  return poison == 0;
}

// Returns whether the update was finite, and so was made.
extern "C" int update(const Entry* entries, const Group* groups, const T* gradient, Index count, Index threads) {
  return sweep<false>(entries, groups, gradient, count, threads) && sweep<true>(entries, groups, gradient, count, threads);
}
