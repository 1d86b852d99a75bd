// The product of two matrices with any strides. It wins where a library's packing and overhead outweigh the work.

struct Product {
  Index rows, depth, columns, threads, left_stride[2], right_stride[2];
};

struct WriteSome {
  T* result;
  Index stride, columns;
  bool adds;
  Ahead* pair;

  INLINE void between_tiles() const { pair[0].fetch(), pair[1].fetch(); }
  INLINE void operator()(Index row, Index column, Vector sum) const {
    T* place = result + row * stride + column;
    if (column + Lanes <= columns) return store(place, adds ? load(place) + sum : sum);
    const Leading leading(columns - column);
    leading.store(place, adds ? leading.load(place) + sum : sum);
  }
};

// Copies some lines of the right factor into panels of `span` columns, and pads the last with zeros. Each panel is then
// contiguous. Lines that lie a power of two apart would compete for a few sets of the cache.
static void pack(const Product& p, const T* right, Index lines, Index span, Index padded, T* packed) {
  const bool has_rows = p.right_stride[1] == 1, has_columns = p.right_stride[0] == 1 && !has_rows;
  for (Index column = 0; column < padded; column += Lanes) {
    const Leading leading(p.columns - column);
    const T* from = right + column * p.right_stride[1];
    T* to = packed + column / span * span * lines + column % span;
    Index step = 0;
    // If the factor is stored transposed, whole squares of it are transposed with vector instructions.
    for (; has_columns && leading.count == Lanes && step + Lanes <= lines; step += Lanes)
      transpose(from + step, p.right_stride[1], to + step * span, span);
    for (; has_rows && step < lines; step++) store(to + step * span, leading.load(from + step * p.right_stride[0]));
    for (; step < lines; step++)
      for (Index lane = 0; lane < Lanes; lane++)
        to[step * span + lane] = lane < leading.count ? from[step * p.right_stride[0] + lane * p.right_stride[1]] : 0;
  }
}

// The block must have contiguous rows or contiguous columns.
static Ahead ahead(const T* first, Index rows, Index columns, const Index* strides, Index turns) {
  const bool has_rows = strides[1] == 1;
  const Index length = has_rows ? columns : rows, count = has_rows ? rows : columns, apart = strides[!has_rows];
  if (count < 1 || strides[has_rows] != 1) return {};
  return apart == length ? Ahead{first, first + count * length, turns} : Ahead{first, first + length, turns, count, apart};
}

// Runs in one thread. It goes through the left factor block by block, so that each block is read from memory once.
static Index multiply_all(const Product& p, const T* left, const T* right, T* result, char* memory) {
  constexpr Index BlockRows = 96, BlockDepth = 128;
  const int width = panel_width(p.columns);
  const Index span = width * Lanes, padded = parts(p.columns, span) * span;
  const bool is_packed = p.right_stride[1] != 1 || padded != p.columns || (p.right_stride[0] > 4 * span && p.rows >= 24);
  // The same goes for the lines of a transposed left factor.
  const bool copies_left = p.left_stride[0] == 1 && p.left_stride[1] % 128 == 0 && padded >= 4 * span;
  Arena arena{memory};
  T* packed = arena.take(1 + is_packed * std::min(p.depth, BlockDepth) * padded);
  T* copy = arena.take(copies_left * BlockDepth * BlockRows);
  if (!memory) return arena.used;

  Index rows[BlockRows], steps[BlockDepth];
  for (Index row = 0; row < BlockRows; row++) rows[row] = row * p.left_stride[0];
  for (Index step = 0; step < BlockDepth; step++) steps[step] = step * (copies_left ? BlockRows : p.left_stride[1]);
  // A thread with no share of the depth takes one turn too, and so writes zeros.
  for (Index step = 0; step < std::max(p.depth, Index(1)); step += BlockDepth) {
    const Index depth = std::min(BlockDepth, p.depth - step);
    const T* lines = right + step * p.right_stride[0];
    if (is_packed) pack(p, lines, depth, span, padded, packed);
    for (Index row = 0; row < p.rows; row += BlockRows) {
      const T* block = left + row * p.left_stride[0] + step * p.left_stride[1];
      // After the last rows comes the next stretch of the depth, and with it new lines of the right factor.
      const bool is_last = row + BlockRows >= p.rows;
      const Index turns = parts(p.columns, span) * (std::min(BlockRows, p.rows - row) / tile_rows(width));
      const T* next = is_last ? left + (step + depth) * p.left_stride[1] : block + BlockRows * p.left_stride[0];
      Ahead pair[] = {ahead(next, std::min(BlockRows, p.rows), depth, p.left_stride, turns),
                      is_last ? ahead(lines + depth * p.right_stride[0], std::min(depth, p.depth - step - depth), p.columns, p.right_stride, turns)
                              : Ahead{result + (row + BlockRows) * p.columns, result + std::min(row + 2 * BlockRows, p.rows) * p.columns, turns}};
      const Index count = std::min(BlockRows, p.rows - row);
      for (Index line = 0; copies_left && line < depth; line++) copy_padded(copy + line * BlockRows, block + line * p.left_stride[1], count, count);
      for (Index column = 0; column < p.columns; column += span) {
        const WriteSome write{result + row * p.columns + column, p.columns, p.columns - column, step > 0, pair};
        multiply(width, copies_left ? copy : block, rows, count, steps, depth,
                 is_packed ? packed + column * depth : lines + column, is_packed ? span : p.right_stride[0], write);
      }
    }
  }
  return 0;
}

// Threads divide the batch, as the loops around this do. That is the rows, or the depth for a weight's gradient.
static Index product(const Product* problem, const T* left, const T* right, T* result, char* memory) {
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

struct Batch {
  Product each;
  Index count, left_stride, right_stride;
};

// Each thread takes whole products, if there are enough of them.
extern "C" Index products(const Batch* batch, const T* left, const T* right, T* result, char* memory) {
  Product own = batch->each;
  const Index teams = batch->count >= own.threads ? own.threads : 1, entries = own.rows * own.columns;
  own.threads /= teams;
  const Index each = product(&own, nullptr, nullptr, nullptr, nullptr);
  if (!memory) return each * teams;
  auto run = [&](Index team) {
    for (Index i = share(batch->count, team, teams); i < share(batch->count, team + 1, teams); i++)
      product(&own, left + i * batch->left_stride, right + i * batch->right_stride, result + i * entries, memory + team * each);
  };
  if (teams == 1) return run(0), 0;
#pragma omp parallel for num_threads(teams)
  for (Index team = 0; team < teams; team++) run(team);
  return 0;
}

// A 1x1 convolution is such a product, with a row for each pixel.
static Index pixels(const Problem& p) { return p.images * p.small.size[0] * p.small.size[1]; }

EXPORT(to_small) {
  const Problem& p = *problem;
  const Product own{pixels(p), p.large.channels, p.small.channels, p.threads, {p.large.channels, 1}, {p.large_stride, p.small_stride}};
  return product(&own, large, weight, small, memory);
}

EXPORT(to_large) {
  const Problem& p = *problem;
  const Product own{pixels(p), p.small.channels, p.large.channels, p.threads, {p.small.channels, 1}, {p.small_stride, p.large_stride}};
  return product(&own, small, weight, large, memory);
}

// The result is row-major.
EXPORT(to_weight) {
  const Problem& p = *problem;
  const Product own{p.small.channels, pixels(p), p.large.channels, p.threads, {1, p.small.channels}, {p.large.channels, 1}};
  return product(&own, small, large, weight, memory);
}
