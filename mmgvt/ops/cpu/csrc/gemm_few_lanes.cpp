// The tokens that are left over after whole vectors: one of a 7x7 map's 49, or four of a 14x14 map's 196.
#include "gemm.h"

#if defined(__AVX512F__)
namespace {

// Returns a vector whose lane i is the sum of the lanes of rows[i].
template <int kCount>
INLINE Vec sums_of_lanes(const Vec (&rows)[kCount]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Vec next[kCount / 2];
  UNROLL for (int i = 0; i < kCount / 2; ++i) next[i] =
      zip<0>(rows[i], rows[i + kCount / 2], lanes) + zip<kLanes / 2>(rows[i], rows[i + kCount / 2], lanes);
  if constexpr (kCount > 2) {
    return sums_of_lanes(next);
  } else {
    return next[0];
  }
}

}  // namespace

void gemm_few_lanes(Scalars a, Vectors<const float> b, Vectors<float> c, i64 rows, i64 depth, Start start) {
  constexpr i64 kRows = kLanes / kFewLanes, kDepthAtOnce = 768;
  Vec columns[kDepthAtOnce / kLanes][kFewLanes];
  for (i64 from = 0; from < depth; from += kDepthAtOnce, start.adds = true) {
    const i64 count = std::min(kDepthAtOnce, depth - from);
    each_vector(count, [&](i64 k, i64 some) __attribute__((always_inline)) {
      read_lanes([&](int lane) { return lane < some ? b.data + (from + k + lane) * b.pitch : nullptr; }, kFewLanes,
                 [&](i64 column, Vec x) { columns[k / kLanes][column] = x; });
    });
    for (i64 m = 0; m < rows; m += kRows) {
      Vec sums[kLanes] = {};
      each_vector(count, [&](i64 k, i64 some) __attribute__((always_inline)) {
        UNROLL for (i64 r = 0; r < kRows; ++r) {
          const float* row = a.data + std::min(m + r, rows - 1) * a.row + from + k;
          prefetch(row + 2 * kRows * a.row, 1);
          const Vec weights = load(row, some);
          UNROLL for (i64 j = 0; j < kFewLanes; ++j) sums[r * kFewLanes + j] += weights * columns[k / kLanes][j];
        }
      });
      const Vec totals = sums_of_lanes(sums);
      for (i64 r = 0; r < std::min(kRows, rows - m); ++r) {
        float* out = c.data + (m + r) * c.pitch;
        const Vec first = start.adds ? load(out) : splat(start.bias ? start.bias[m + r] : 0.f);
        const Vec own = _mm512_permutexvar_ps((__m512i)(lane_numbers() + int(r * kFewLanes)), totals);
        store(out, lane_numbers() < int(kFewLanes) ? first + own : Vec{});
      }
    }
  }
}
#endif
