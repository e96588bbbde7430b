#include "gemm.h"

namespace {

// A block of `b` has at most so many rows and vectors, and stays in the L1 cache while all of `a` passes it.
constexpr i64 kBlockDepth = 96, kBlockVectors = 64 / kLanes;
constexpr i64 kPackedRows = 48;  // of `a`
constexpr int kShortRows = 4;

struct Float32 {
  static INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
};

// Each lane holds two bfloat16 numbers: those of step k, and of the step that is half of the depth later.
struct Bfloat16 {
  static constexpr unsigned kHighHalf = 0xffff0000u, kHalfOfTheLastPlace = 0x8000u;

  static INLINE Bits rounded(Vec x) { return x == x ? (Bits)x + kHalfOfTheLastPlace : (Bits)x; }
  static INLINE Vec pair(Vec first, Vec second) { return (Vec)(rounded(first) >> 16 | (rounded(second) & kHighHalf)); }

  static INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#if defined(__AVX512F__)  // Python asks this build for bfloat16 only if the processor has the instruction
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + (Vec)((Bits)a & kHighHalf) * (Vec)((Bits)b & kHighHalf) + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
  }
};

// Every lane gets the bits of `*from`, which need not be a number.
INLINE Vec broadcast(const float* from) {
  std::uint32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return (Vec)(Bits{} | bits);
}

struct Request {
  const float *next = nullptr, *end = nullptr;
  i64 step = 0;  // floats for each row of tiles
};
thread_local Request requests[2];

struct Product {
  Scalars a;
  Vectors<const float> b;
  Vectors<float> c;
  i64 rows, vectors, depth;
  Start start;

  template <class Type, int kRows, int kVectors>
  INLINE void tile(i64 m, i64 v) const {
    Vec sum[kRows][kVectors];
    float* out = c.data + m * c.pitch + v * kLanes;
    UNROLL for (int r = 0; r < kRows; ++r) {
      if (start.adds) {
        UNROLL for (int j = 0; j < kVectors; ++j) sum[r][j] = load(out + r * c.pitch + j * kLanes);
      } else {
        UNROLL for (int j = 0; j < kVectors; ++j) sum[r][j] = splat(start.bias ? start.bias[m + r] : 0.f);
      }
    }
    const float *left = a.data + m * a.row, *right = b.data + v * kLanes;
    for (i64 k = depth; k > 0; --k, left += a.column, right += b.pitch) {
      Vec column[kVectors];
      UNROLL for (int j = 0; j < kVectors; ++j) column[j] = load(right + j * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec scalar = broadcast(left + r * a.row);
        UNROLL for (int j = 0; j < kVectors; ++j) sum[r][j] = Type::multiply_add(sum[r][j], scalar, column[j]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int j = 0; j < kVectors; ++j) store(out + r * c.pitch + j * kLanes, sum[r][j]);
    }
  }

  template <class Type, int kRows>
  INLINE void row_of_tiles(i64 m, Request* ahead) const {
    if (ahead += ahead->next >= ahead->end; ahead->next < ahead->end) {
      prefetch(ahead->next, ahead->step);
      ahead->next += ahead->step;
    }
    if (a.column == 1 && a.row > kBlockDepth) {  // the next rows are too short for the processor to see a stream
      UNROLL for (int r = 0; r < kRows; ++r) prefetch(a.data + (m + kRows + r) * a.row, depth);
    }
    i64 v = 0;
    for (; vectors - v >= kGemmVectors; v += kGemmVectors) tile<Type, kRows, kGemmVectors>(m, v);
    if constexpr (kGemmVectors > 2) {
      if (vectors - v == 3) return tile<Type, kRows, 3>(m, v);
      for (; vectors - v >= 2; v += 2) tile<Type, kRows, 2>(m, v);
    }
    if (v < vectors) tile<Type, kRows, 1>(m, v);
  }

  template <class Type>
  __attribute__((noinline)) void run() const {
    const Product own = *this;          // which no store can change
    Request* volatile once = requests;  // or the compiler would look the thread's own up for each row
    Request* ahead = once;
    i64 m = 0;
    // Two short rows of tiles are faster than a whole one and two single rows.
    for (; rows - m >= kGemmRows && rows - m != 2 * kShortRows; m += kGemmRows)
      own.row_of_tiles<Type, kGemmRows>(m, ahead);
    for (; rows - m >= kShortRows; m += kShortRows) own.row_of_tiles<Type, kShortRows>(m, ahead);
    for (; m < rows; ++m) own.row_of_tiles<Type, 1>(m, ahead);
  }

  Product some_rows(i64 first, i64 most) const {
    const Start own{start.adds, start.bias ? start.bias + first : nullptr};
    const Scalars left{a.data + first * a.row, a.row, a.column};
    return {left, b, {c.data + first * c.pitch, c.pitch}, std::min(most, rows - first), vectors, depth, own};
  }
};

// Columns that lie far apart would evict one another from the cache, so a few rows of each are copied together.
void run_with_packed_columns(const Product& whole) {
  alignas(64) float packed[kBlockDepth * kPackedRows];
  for (i64 m = 0; m < whole.rows; m += kPackedRows) {
    Product part = whole.some_rows(m, kPackedRows);
    for (i64 k = 0; k < part.depth; ++k) {
      const float* column = part.a.data + k * part.a.column;
      each_vector(part.rows, [&](i64 i, i64 count) { store(packed + k * kPackedRows + i, load(column + i, count)); });
      prefetch(column + kPackedRows, kPackedRows);
    }
    part.a = {packed, 1, kPackedRows};
    part.run<Float32>();
  }
}

// to[i] = pair(first[i], second[i]) for i < count, where `second` has `second_count` values and zeros after them.
INLINE void pair_up(float* to, const float* first, const float* second, i64 count, i64 second_count) {
  each_vector(count, [&](i64 i, i64 some) __attribute__((always_inline)) {
    const Vec later = i < second_count ? load(second + i, std::min(some, second_count - i)) : Vec{};
    store(to + i, Bfloat16::pair(load(first + i, some), later));
  });
}

void run_in_bfloat16(const Product& whole) {
  constexpr i64 kPitch = kBlockVectors * kLanes;
  alignas(64) float left[kBlockDepth * kPackedRows], right[kBlockDepth * kPitch];
  const i64 half = ceil_div(whole.depth, 2), later = whole.depth - half, columns = whole.vectors * kLanes;
  for (i64 k = 0; k < half; ++k) {
    const float* row = whole.b.data + k * whole.b.pitch;
    pair_up(right + k * kPitch, row, row + half * whole.b.pitch, columns, k < later ? columns : 0);
  }
  for (i64 m = 0; m < whole.rows; m += kPackedRows) {
    Product part = whole.some_rows(m, kPackedRows);
    const Scalars a = part.a;
    if (a.column == 1) {
      for (i64 r = 0; r < part.rows; ++r) {
        pair_up(left + r * kBlockDepth, a.data + r * a.row, a.data + r * a.row + half, half, later);
      }
      part.a = {left, kBlockDepth, 1};
    } else {
      for (i64 k = 0; k < half; ++k) {
        const float* column = a.data + k * a.column;
        pair_up(left + k * kPackedRows, column, column + half * a.column, part.rows, k < later ? part.rows : 0);
      }
      part.a = {left, 1, kPackedRows};
    }
    part.b = {right, kPitch};
    part.depth = half;
    part.run<Bfloat16>();
  }
}

}  // namespace

void read_ahead(const float* first, i64 count, bool is_urgent) {
  requests[0] = requests[1];
  requests[1] = {first, first + count, (is_urgent ? 32 : 8) * kFloatsPerLine};
}

void gemm(Scalars a, Vectors<const float> b, Vectors<float> c, i64 rows, i64 vectors, i64 depth, Start start,
          Precision precision) {
  const bool in_pairs = precision == Precision::kBfloat16, is_narrow = vectors <= 2;
  if (is_narrow && !in_pairs) return Product{a, b, c, rows, vectors, depth, start}.run<Float32>();
  const i64 block_depth = ceil_div(depth, ceil_div(depth, in_pairs ? 2 * kBlockDepth : kBlockDepth));
  for (i64 k = 0; k < depth; k += block_depth, start.adds = true) {
    for (i64 v = 0; v < vectors; v += kBlockVectors) {
      const Product block{{a.data + k * a.column, a.row, a.column},
                          {b.data + k * b.pitch + v * kLanes, b.pitch},
                          {c.data + v * kLanes, c.pitch},
                          rows,
                          std::min(kBlockVectors, vectors - v),
                          std::min(block_depth, depth - k),
                          start};
      if (in_pairs) {
        run_in_bfloat16(block);
      } else if (a.column > kBlockDepth && a.column % 32 == 0) {
        run_with_packed_columns(block);
      } else {
        block.run<Float32>();
      }
    }
  }
}
