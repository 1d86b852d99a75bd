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

// In one thread.
static Index multiply_all(const Product& p, const T* left, const T* right, T* result, char* memory) {
  const int width = panel_width(p.columns);
  const Index span = width * Lanes, padded = parts(p.columns, span) * span;
  const bool is_packed = p.right_stride[1] != 1 || padded != p.columns;
  Arena arena{memory};
  Index *rows = arena.take<Index>(p.rows), *steps = arena.take<Index>(p.depth);
  T* packed = arena.take(is_packed * p.depth * padded);
  if (!memory) return arena.used;

  for (Index step = 0; is_packed && step < p.depth; step++) {
    T* line = packed + step * padded;
    const T* from = right + step * p.right_stride[0];
    const Index whole = p.right_stride[1] == 1 ? p.columns / Lanes * Lanes : 0;
    for (Index column = 0; column < padded; column += Lanes) at(line + column) = column < whole ? at(from + column) : Vector{};
    for (Index column = whole; column < p.columns; column++) line[column] = from[column * p.right_stride[1]];
  }
  for (Index row = 0; row < p.rows; row++) rows[row] = row * p.left_stride[0];
  for (Index step = 0; step < p.depth; step++) steps[step] = step * p.left_stride[1];
  for (Index column = 0; column < p.columns; column += span)
    multiply(width, left, rows, p.rows, steps, p.depth, (is_packed ? packed : right) + column,
             is_packed ? padded : p.right_stride[0], WriteSome{result + column, p.columns, p.columns - column});
  return 0;
}

// Threads share the batch, as the loops around this do: the rows, or for a weight's gradient the depth.
extern "C" Index product(const Product* problem, const T* left, const T* right, T* result, char* memory) {
  const Product& p = *problem;
  if (p.threads == 1) return multiply_all(p, left, right, result, memory);
  const bool is_summed = p.depth > std::max(p.rows, p.columns);
  const Index entries = p.rows * p.columns, length = is_summed ? p.depth : p.rows;
  Product largest = p;
  (is_summed ? largest.depth : largest.rows) = parts(length, p.threads);
  const Index each = multiply_all(largest, nullptr, nullptr, nullptr, nullptr);
  Arena arena{memory};
  char* scratch = arena.take<char>(each * p.threads);
  T* terms = arena.take(is_summed * (p.threads - 1) * entries);
  if (!memory) return arena.used;
#pragma omp parallel for num_threads(p.threads)
  for (Index number = 0; number < p.threads; number++) {
    const Index first = share(length, number, p.threads);
    Product own = p;
    (is_summed ? own.depth : own.rows) = share(length, number + 1, p.threads) - first;
    T* target = !is_summed ? result + first * p.columns : number ? terms + (number - 1) * entries : result;
    multiply_all(own, left + first * p.left_stride[is_summed], right + is_summed * first * p.right_stride[0], target, scratch + number * each);
  }
  for (Index number = 0; is_summed && number < p.threads - 1; number++) {
#pragma omp simd
    for (Index i = 0; i < entries; i++) result[i] += terms[number * entries + i];
  }
  return 0;
}
