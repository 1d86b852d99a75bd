// Images from row-major to channels-last and back, which is the transpose of each one's matrix.

struct Matrices {
  Index count, height, width, threads;
};

extern "C" Index transposed(const Matrices* matrices, const T* source, T* result, T*, char*) {
  if (!source) return 0;  // This kernel needs no scratch memory.
  constexpr Index Block = 256;
  const Index height = matrices->height, width = matrices->width;
  const Index down = parts(height, Block), across = parts(width, Block);
#pragma omp parallel for num_threads(matrices->threads)
  for (Index block = 0; block < matrices->count * down * across; block++) {
    const Index top = block / across % down * Block, left = block % across * Block;
    const Index rows = std::min(Block, height - top), columns = std::min(Block, width - left);
    const Index start = block / (down * across) * height * width;
    const T* from = source + start + top * width + left;
    T* to = result + start + left * height + top;
    const auto square = [=](Index y, Index x) {
      if (y + Lanes <= rows && x + Lanes <= columns) return transpose(from + y * width + x, width, to + x * height + y, height);
      for (Index row = y; row < std::min(y + Lanes, rows); row++)
        for (Index column = x; column < std::min(x + Lanes, columns); column++) to[column * height + row] = from[row * width + column];
    };
    // The inner loop runs along the longer side, where the processor can prefetch.
    const bool is_wide = width >= height;
    for (Index outer = 0; outer < (is_wide ? rows : columns); outer += Lanes)
      for (Index inner = 0; inner < (is_wide ? columns : rows); inner += Lanes) square(is_wide ? outer : inner, is_wide ? inner : outer);
  }
  return 0;
}
