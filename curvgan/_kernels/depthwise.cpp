// Convolutions with one channel a group, on channels-last images whose channels fill whole vectors.

// Calls `visit` with each tap that joins the pixel (y, x) of one image to a pixel of the other, and that pixel's offset.
template <bool FromLarge, typename Visit>
static INLINE void for_each_tap(const Problem& p, Index image, Index y, Index x, Visit visit) {
  const Image& other = FromLarge ? p.small : p.large;
  auto partner = [&](int axis, Index place, Index tap) -> Index {
    const int32_t shift = tap * p.dilation[axis] - p.padding[axis], stride = p.stride[axis], gap = place - shift;
    return !FromLarge ? place * stride + shift : stride == 1 ? gap : gap % stride ? -1 : gap / stride;
  };
  for (Index i = 0; i < p.kernel[0]; i++) {
    const Index row = partner(0, y, i);
    for (Index j = 0; other.has(row, 0) && j < p.kernel[1]; j++)
      if (const Index column = partner(1, x, j); other.has(row, column))
        visit(i * p.kernel[1] + j, other.offset(image, 0, row, column));
  }
}

static INLINE Index entry_of(const Problem& p, Index tap, Index channel) {
  return channel * p.group_stride + tap / p.kernel[1] * p.tap_stride[0] + tap % p.kernel[1] * p.tap_stride[1];
}

template <bool Up>
static Index convolve(const Problem& p, const T* from, T* to, const T* weight, char* memory) {
  const Image& target = Up ? p.large : p.small;
  const Index taps = p.kernel[0] * p.kernel[1], channels = p.groups;
  Arena arena{memory};
  T* packed = arena.take(taps * channels);
  Index* lists = arena.take<Index>(p.threads * (2 * taps + 8));
  if (!memory) return arena.used;
  for (Index entry = 0; entry < taps * channels; entry++) packed[entry] = weight[entry_of(p, entry / channels, entry % channels)];
#pragma omp parallel for num_threads(p.threads)
  for (Index row = 0; row < p.images * target.size[0]; row++) {
    Index* list = lists + omp_get_thread_num() * (2 * taps + 8);
    for (Index x = 0, image = row / target.size[0], y = row % target.size[0]; x < target.size[1]; x++) {
      Index *end = list, c = 0;
      for_each_tap<Up>(p, image, y, x, [&](Index tap, Index pixel) { *end++ = tap * channels, *end++ = pixel; });
      auto sum_vectors = [&](auto width) {
        for (; c + width * Lanes <= channels; c += width * Lanes) {
          Vector sums[decltype(width)::value] = {};
          for (const Index* pair = list; pair != end; pair += 2)
            UNROLLED for (int v = 0; v < width; v++) sums[v] += at(packed + pair[0] + c + v * Lanes) * at(from + pair[1] + c + v * Lanes);
          UNROLLED for (int v = 0; v < width; v++) at(to + target.offset(image, c + v * Lanes, y, x)) = sums[v];
        }
      };
      sum_vectors(std::integral_constant<int, 4>{});
      sum_vectors(std::integral_constant<int, 1>{});
    }
  }
  return 0;
}

EXPORT(to_small) { return convolve<false>(*problem, large, small, weight, memory); }

EXPORT(to_large) { return convolve<true>(*problem, small, large, weight, memory); }

EXPORT(to_weight) {
  const Problem& p = *problem;
  const Index channels = p.groups, size = p.kernel[0] * p.kernel[1] * channels, rows = p.images * p.small.size[0];
  Arena arena{memory};
  T* sums = arena.take(2 * p.threads * size);
  if (!memory) return arena.used;
#pragma omp parallel for num_threads(p.threads)
  for (Index copy = 0; copy < p.threads; copy++) {
    T *total = sums + 2 * copy * size, *of_row = total + size;  // one long sum would round far more
    std::fill_n(total, 2 * size, 0);
    for (Index row = share(rows, copy, p.threads); row < share(rows, copy + 1, p.threads); row++) {
      for (Index x = 0, image = row / p.small.size[0], y = row % p.small.size[0]; x < p.small.size[1]; x++) {
        const T* own = small + p.small.offset(image, 0, y, x);
        for_each_tap<false>(p, image, y, x, [&](Index tap, Index pixel) {
          for (Index c = 0; c < channels; c += Lanes) at(of_row + tap * channels + c) += at(own + c) * at(large + pixel + c);
        });
      }
      for (Index entry = 0; entry < size; entry += Lanes) at(total + entry) += at(of_row + entry), at(of_row + entry) = Vector{};
    }
  }
  for (Index entry = 0; entry < size; entry++) {
    for (Index copy = 1; copy < p.threads; copy++) sums[entry] += sums[2 * copy * size + entry];
    weight[entry_of(p, entry / channels, entry % channels)] = sums[entry];
  }
  return 0;
}
