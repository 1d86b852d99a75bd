// A convolution whose result has only a few channels, as beside an image. Those would leave most lanes idle, so the
// vectors run along a whole patch instead: one product gives each pixel's patch, and the patches are added up.

static Index spread(const Problem& p, T* large, const T* small, const T* weight, char* memory) {
  constexpr Index Block = 48;  // The patches of this many pixels stay in the L1 cache.
  const Index channels = p.large.channels, depth = p.small.channels, patch_line = p.kernel[1] * channels;
  const int width = panel_width(p.kernel[0] * patch_line);
  const Index span = width * Lanes, panels = parts(p.kernel[0] * patch_line, span), columns = panels * span;
  // A task is a band of rows of one image. It adds up in lines that reach over both edges.
  const Index bands = std::min(p.large.size[0], p.images % p.threads && p.images < 4 * p.threads ? p.threads : 1);
  const Index margin = std::max(p.padding[1], Index(0)), reach = (p.small.size[1] - 1) * p.stride[1] + p.kernel[1] - p.padding[1];
  const Index line = (margin + std::max(reach, p.large.size[1])) * channels + Lanes;
  const Index thread_size = parts(parts(p.large.size[0], bands) * line + Block * columns + Lanes, Lanes) * Lanes;
  Arena arena{memory};
  T *packed = arena.take(depth * columns), *scratch = arena.take(p.threads * thread_size);
  Index *rows = arena.take<Index>(Block), *steps = arena.take<Index>(depth);
  if (!memory) return arena.used;

  std::fill_n(packed, depth * columns, 0);
  for (Index column = 0; column < p.kernel[0] * patch_line; column++) {
    const T* filter = weight + column / patch_line * p.tap_stride[0] + column % patch_line / channels * p.tap_stride[1] +
                      column % channels * p.large_stride;
    T* place = packed + column / span * depth * span + column % span;
    for (Index k = 0; k < depth; k++) place[k * span] = filter[k * p.small_stride];
  }
  count_up(rows, Block, p.small.stride[1]), count_up(steps, depth, p.small.channel_stride);
  // Vectors that overlap are added far apart in time, since a load must wait long for a store that it only partly covers.
  const Index step = p.stride[1] * channels, apart = parts(parts(patch_line, Lanes) * Lanes, step);

#pragma omp parallel for num_threads(p.threads)
  for (Index task = 0; task < p.images * bands; task++) {
    const Index image = task / bands, top = share(p.large.size[0], task % bands, bands), bottom = share(p.large.size[0], task % bands + 1, bands);
    T *patches = scratch + omp_get_thread_num() * thread_size, *sums = patches + Block * columns + Lanes;
    std::fill_n(sums, (bottom - top) * line, 0);
    for (Index y = 0; y < p.small.size[0]; y++) {
      const Index origin = y * p.stride[0] - p.padding[0], first_tap = std::max(top - origin, Index(0)), last_tap = std::min(bottom - origin, p.kernel[0]);
      for (Index x = 0, count; first_tap < last_tap && x < p.small.size[1]; x += count) {
        count = std::min(Block, p.small.size[1] - x);
        const T* pixels = small + p.small.offset(image, 0, y, x);
        for (Index panel = 0; panel < panels; panel++)
          multiply(width, pixels, rows, count, steps, depth, packed + panel * depth * span, span, Write{patches + panel * span, columns, false},
                   Stretch{pixels + count * p.small.stride[1], panel ? 0 : count * depth});
        for (Index turn = 0; turn < std::min(apart, count); turn++) {
          for (Index tap = first_tap; tap < last_tap; tap++) {
            T* into = sums + (origin + tap - top) * line + (margin - p.padding[1]) * channels + x * step;
            for (Index entry = 0; entry < patch_line; entry += Lanes) {
              const Leading leading(patch_line - entry);
              for (Index i = turn; i < count; i += apart) add_to(into + i * step + entry, leading.load(patches + i * columns + tap * patch_line + entry));
            }
          }
        }
      }
    }
    for (Index y = top; y < bottom; y++)
      std::copy_n(sums + (y - top) * line + margin * channels, p.large.size[1] * channels, large + p.large.offset(image, 0, y, 0));
  }
  return 0;
}

EXPORT(to_large) { return spread(*problem, large, small, weight, memory); }

// This kernel supports only stride 1.
EXPORT(to_small) {
  const Problem twin = problem->mirrored(weight);
  return spread(twin, small, large, weight, memory);
}
