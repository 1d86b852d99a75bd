// The product of two small matrices with any strides, where a library's own overhead would outweigh the work.

struct Product {
  Index rows, depth, columns, threads, left_stride[2], right_stride[2];
};

struct WriteSome {
  T* result;
  Index stride, columns;

  INLINE void between_tiles() const {}
  INLINE void operator()(Index row, Index column, Vector sum) const {
    T* place = result + row * stride + column;
    if (column + Lanes <= columns) at(place) = sum;
    else for (Index lane = 0; lane < columns - column; lane++) place[lane] = sum[lane];
  }
};

extern "C" Index product(const Product* problem, const T* left, const T* right, T* result, char* memory) {
  const Product& p = *problem;
  const int width = panel_width(p.columns);
  const Index span = width * Lanes, padded = parts(p.columns, span) * span;
  const bool is_packed = p.right_stride[1] != 1 || padded != p.columns;
  Arena arena{memory};
  Index *rows = arena.take<Index>(p.rows), *steps = arena.take<Index>(p.depth);
  T* packed = arena.take(is_packed * p.depth * padded);
  if (!memory) return arena.used;

  for (Index row = 0; row < p.rows; row++) rows[row] = row * p.left_stride[0];
  for (Index step = 0; step < p.depth; step++) steps[step] = step * p.left_stride[1];
  for (Index step = 0; is_packed && step < p.depth; step++) {
    T* line = packed + step * padded;
    const T* from = right + step * p.right_stride[0];
    const Index whole = p.right_stride[1] == 1 ? p.columns / Lanes * Lanes : 0;
    for (Index column = 0; column < padded; column += Lanes) at(line + column) = column < whole ? at(from + column) : Vector{};
    for (Index column = whole; column < p.columns; column++) line[column] = from[column * p.right_stride[1]];
  }
  auto multiply_share = [&](Index number) {
    const Index first = share(p.rows, number, p.threads), count = share(p.rows, number + 1, p.threads) - first;
    for (Index column = 0; column < p.columns; column += span)
      multiply(width, left, rows + first, count, steps, p.depth, (is_packed ? packed : right) + column,
               is_packed ? padded : p.right_stride[0], WriteSome{result + first * p.columns + column, p.columns, p.columns - column});
  };
  if (p.threads == 1) return multiply_share(0), 0;
#pragma omp parallel for num_threads(p.threads)
  for (Index number = 0; number < p.threads; number++) multiply_share(number);
  return 0;
}
