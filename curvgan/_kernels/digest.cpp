// A digest of the bytes of several tensors.

// `table` holds the number of tensors, then their addresses, and then their sizes in bytes.
extern "C" uint64_t digest(const uint64_t* table, void*, void*, void*, void*) {
  typedef uint32_t Words __attribute__((vector_size(VectorBytes)));
  // Each step is one to one in the state and in the new words, so a change to a single word always shows.
  auto mixed = [](Words state, Words words) {
    state = (state ^ words) * 0x9e3779b1;
    return state ^ state >> 15;
  };
  constexpr int Streams = 6;  // This many independent states hide the latency of the multiplication.
  Words states[Streams] = {}, words;
  for (uint64_t count = table[0], tensor = 1; tensor <= count; tensor++) {
    const char *next = (const char*)table[tensor], *end = next + table[count + tensor];
    while (end - next >= Streams * VectorBytes) {
      UNROLLED for (int i = 0; i < Streams; i++, next += VectorBytes) {
        std::memcpy(&words, next, VectorBytes);
        states[i] = mixed(states[i], words);
      }
    }
    for (; next < end; next += VectorBytes) {
      words = Words{};
      std::memcpy(&words, next, std::min<Index>(VectorBytes, end - next));
      states[0] = mixed(states[0], words);
    }
  }
  uint64_t total = 0;
  for (int i = 0; i < Streams; i++)
    for (int lane = 0; lane < VectorBytes / 4; lane++) total = (total ^ total >> 29 ^ states[i][lane]) * 0x9e3779b97f4a7c15;
  return total;
}
