// Transposes a stack of matrices, as from row-major images to channels-last ones and back.

// An axis of a tensor, with its stride in the source and in the result.
struct Axis {
  Index size, from, to;
};

// Each row is contiguous in the source, and each column in the result. The other axes count the matrices.
struct Matrices {
  Index threads;
  Axis rows, columns, others[3];
};

extern "C" Index transposed(const Matrices* matrices, const T* source, T* result, T*, char*) {
  if (!source) return 0;  // This kernel needs no scratch memory.
  constexpr Index Block = 256;
  const Matrices m = *matrices;
  const Index height = m.rows.size, width = m.columns.size, from_line = m.rows.from, to_line = m.columns.to;
  const Index down = parts(height, Block), across = parts(width, Block);
  const Index count = m.others[0].size * m.others[1].size * m.others[2].size;
#pragma omp parallel for num_threads(m.threads)
  for (Index block = 0; block < count * down * across; block++) {
    const Index top = block / across % down * Block, left = block % across * Block;
    const Index rows = std::min(Block, height - top), columns = std::min(Block, width - left);
    const T* from = source + top * from_line + left;
    T* to = result + left * to_line + top;
    for (Index axis = 2, rest = block / (down * across); axis >= 0; rest /= m.others[axis--].size) {
      from += rest % m.others[axis].size * m.others[axis].from;
      to += rest % m.others[axis].size * m.others[axis].to;
    }
    const auto square = [=](Index y, Index x) {
      if (y + Lanes <= rows && x + Lanes <= columns) return transpose(from + y * from_line + x, from_line, to + x * to_line + y, to_line);
      for (Index row = y; row < std::min(y + Lanes, rows); row++)
        for (Index column = x; column < std::min(x + Lanes, columns); column++) to[column * to_line + row] = from[row * from_line + column];
    };
    // The inner loop runs along the longer side, where the processor can prefetch. A strip is a whole cache line wide.
    const bool is_wide = width >= height;
    constexpr Index Strip = 64 / sizeof(T);
    for (Index strip = 0, end = is_wide ? rows : columns; strip < end; strip += Strip)
      for (Index inner = 0; inner < (is_wide ? columns : rows); inner += Lanes)
        for (Index outer = strip; outer < std::min(strip + Strip, end); outer += Lanes) square(is_wide ? outer : inner, is_wide ? inner : outer);
  }
  return 0;
}
