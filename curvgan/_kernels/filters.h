// Lanes x Lanes filters, with one kind of channel along the vectors. Moved entry by entry, the weight of a wide layer
// would cost more than its products.
struct Filters {
  const Problem& p;
  const Index lane_stride, row_stride;
  T* const memory;
  const Index taps = p.kernel[0] * p.kernel[1];
  const bool is_flipped = p.tap_stride[1] < 0;
  const bool is_dense = std::abs(p.tap_stride[1]) == 1 && (p.kernel[0] == 1 || p.tap_stride[0] == p.kernel[1] * p.tap_stride[1]);

  static Index size(const Problem& p) { return (2 * p.kernel[0] * p.kernel[1] + 2) * Lanes * Lanes; }
  INLINE T* tap(Index row, Index number) const { return memory + (row * taps + (is_flipped ? taps - 1 - number : number)) * Lanes; }

  // The memory to prefetch: the filters of the given numbers of rows and lanes.
  Ahead ahead(const T* first, Index rows, Index lanes, Index turns) const {
    if (row_stride == taps) return {first, first + rows * taps, turns, lanes, lane_stride};
    return lane_stride == taps ? Ahead{first, first + lanes * taps, turns, rows, row_stride} : Ahead{};
  }

  void read(const T* weight) const {
    const T* first = weight - is_flipped * (taps - 1);
    if (is_dense && row_stride == taps) {
      for (Index entry = 0; entry < Lanes * taps; entry += Lanes) transpose(first + entry, lane_stride, memory + entry * Lanes, Lanes);
    } else if (taps == 1 && lane_stride == 1) {
      for (Index row = 0; row < Lanes; row++) store(memory + row * Lanes, load(weight + row * row_stride));
    } else if (is_dense && lane_stride == taps) {
      T* copy = memory + size(p) / 2;  // A copy is needed, since whole vectors would reach past the weight's end.
      for (Index row = 0; row < Lanes; row++) std::memcpy(copy + row * Lanes * taps, first + row * row_stride, Lanes * taps * sizeof(T));
      for (Index row = 0; row < Lanes; row++)
        for (Index entry = 0; entry < taps; entry += Lanes) transpose(copy + row * Lanes * taps + entry, taps, memory + (row * taps + entry) * Lanes, Lanes);
    } else {
      for_each_entry([&](T& own, Index offset) { own = weight[offset]; });
    }
  }

  void write(T* weight) const {
    if (!is_dense || is_flipped || row_stride != taps) return for_each_entry([&](T& own, Index offset) { weight[offset] = own; });
    for (Index entry = 0; entry < Lanes * taps; entry += Lanes) transpose(memory + entry * Lanes, Lanes, weight + entry, lane_stride);
  }

  template <typename Visit>
  void for_each_entry(Visit visit) const {
    for (Index i = 0; i < p.kernel[0]; i++)
      for (Index j = 0; j < p.kernel[1]; j++)
        for (Index row = 0; row < Lanes; row++)
          for (Index lane = 0; lane < Lanes; lane++)
            visit(tap(row, i * p.kernel[1] + j)[lane], row * row_stride + lane * lane_stride + i * p.tap_stride[0] + j * p.tap_stride[1]);
  }
};
