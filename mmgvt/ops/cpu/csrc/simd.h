// Vector arithmetic. The sources are compiled once per instruction set, which fixes kLanes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using i64 = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr int kFloatsPerLine = 16;  // of the cache
constexpr int kTogether = 4;        // vectors that go through a long formula side by side
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Vec load(const float* from) { return *(const UnalignedVec*)from; }
INLINE void store(float* to, Vec x) { *(UnalignedVec*)to = x; }

INLINE float* floats(Vec* vectors) { return reinterpret_cast<float*>(vectors); }
INLINE const float* floats(const Vec* vectors) { return reinterpret_cast<const float*>(vectors); }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Copies `rows` runs of `count` floats, where 0 < count <= 2 * kPiece. Two moves that overlap cover a run.
template <int kPiece = kLanes>
INLINE void copy_short_runs(float* to, i64 to_pitch, const float* from, i64 from_pitch, i64 rows, i64 count) {
  if constexpr (kPiece > 1) {
    if (count < kPiece) return copy_short_runs<kPiece / 2>(to, to_pitch, from, from_pitch, rows, count);
  }
  typedef float Piece __attribute__((vector_size(4 * kPiece), may_alias, aligned(4)));
  for (i64 row = 0; row < rows; ++row, to += to_pitch, from += from_pitch) {
    *(Piece*)to = *(const Piece*)from;
    *(Piece*)(to + count - kPiece) = *(const Piece*)(from + count - kPiece);
  }
}

// Reads `count` floats and zeroes the other lanes.
INLINE Vec load(const float* from, i64 count) {
  if (count == kLanes) return load(from);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // the sanitiser cannot see masked moves
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < int(count)));
#else
  Vec x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
#endif
}

INLINE void store(float* to, Vec x, i64 count) {
  if (count == kLanes) {
    store(to, x);
  } else {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#else
    const Vec copy = x;
    copy_short_runs<kLanes / 2>(to, 0, floats(&copy), 0, 1, count);
#endif
  }
}

// Asks for `count` floats to be brought near. A prefetch never faults.
INLINE void prefetch(const float* from, i64 count) {
  constexpr int kForReading = 0, kIntoL2 = 2;
  for (i64 i = 0; i < count; i += kFloatsPerLine) __builtin_prefetch(from + i, kForReading, kIntoL2);
}

// Both return `b` if either is NaN.
#if defined(__AVX512F__)
INLINE Vec vmax(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif defined(__AVX2__)
INLINE Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec vmax(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec vmin(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE Vec vsqrt(Vec x) {
  Vec roots;
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(x[lane]);
  return roots;
}

INLINE Vec vabs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

INLINE float lane_sum(Vec x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

// exp(x) in place for x <= 0, to 2e-7, and exactly 0 from -88 down. Several vectors go through each step together,
// since one alone would leave the processor waiting for the step before.
template <int kCount>
INLINE void exp_negative(Vec (&x)[kCount]) {
  constexpr float kRounder = 12582912.f + 127;  // adding 1.5 * 2^23 leaves an integer in the low bits; 127 is the bias
  constexpr float kLog2OfE = 1.44269504f, kLogOf2 = 0.693147181f, kUnderflow = -88.f;
  constexpr float kPolynomial[] = {4.191511211e-02f, 1.666766319e-01f, 4.999889834e-01f, 9.999996659e-01f, 1.f};
  constexpr unsigned kMantissaBits = 23;
  Vec power[kCount], sum[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = vmax(splat(kUnderflow), x[i]);
    const Vec rounded = x[i] * kLog2OfE + kRounder;
    power[i] = (Vec)((Bits)rounded << kMantissaBits);
    x[i] -= (rounded - kRounder) * kLogOf2;  // within log(2) / 2 of 0
    sum[i] = splat(8.291728679e-03f);
  }
  UNROLL for (float coefficient : kPolynomial) {
    UNROLL for (int i = 0; i < kCount; ++i) sum[i] = sum[i] * x[i] + coefficient;
  }
  UNROLL for (int i = 0; i < kCount; ++i) x[i] = sum[i] * power[i];
}

INLINE Vec exp_negative(Vec x) {
  Vec alone[] = {x};
  exp_negative(alone);
  return alone[0];
}

constexpr float kTailEnd = 6.f;

// The standard normal's mass beyond a in [0, kTailEnd], as the 16th power of a minimax fit: no exp, no division.
template <int kCount>
INLINE void normal_tail(const Vec (&a)[kCount], Vec (&tail)[kCount]) {
  constexpr float kPolynomial[] = {-8.565534853e-06f, -2.639754202e-06f, 5.867209730e-04f, -1.260819385e-03f,
                                   -1.785531203e-02f, -4.775409612e-02f, 9.576032900e-01f};
  UNROLL for (int i = 0; i < kCount; ++i) tail[i] = splat(6.554725325e-07f);
  UNROLL for (float coefficient : kPolynomial) {
    UNROLL for (int i = 0; i < kCount; ++i) tail[i] = tail[i] * a[i] + coefficient;
  }
  UNROLL for (int squaring = 0; squaring < 4; ++squaring) {
    UNROLL for (int i = 0; i < kCount; ++i) tail[i] *= tail[i];
  }
}

// The erf form of GELU in place, to 1e-6. With kBackward, `grad` is multiplied by its derivative.
template <int kCount, bool kBackward = false>
INLINE void gelu(Vec* x, Vec* grad = nullptr) {
  constexpr float kInverseRootOf2Pi = 0.398942280f;
  Vec a[kCount], tail[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) a[i] = vmin(splat(kTailEnd), vabs(x[i]));
  normal_tail(a, tail);
  if constexpr (kBackward) {
    Vec density[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) density[i] = -0.5f * x[i] * x[i];
    exp_negative(density);
    UNROLL for (int i = 0; i < kCount; ++i) {
      grad[i] *= (x[i] > 0.f ? 1.f - tail[i] : tail[i]) + x[i] * kInverseRootOf2Pi * density[i];
    }
  }
  UNROLL for (int i = 0; i < kCount; ++i) x[i] = vmax(Vec{}, x[i]) - a[i] * tail[i];
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// Shuffles across the halves of an AVX2 register are slow, so only the last round makes any.
INLINE void transpose(Vec (&rows)[kLanes]) {
  Vec pairs[kLanes], quads[kLanes];
  UNROLL for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  UNROLL for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  UNROLL for (int i = 0; i < kLanes / 2; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}
#else
// Interleaves the lanes of a and b from lane kFrom on.
template <int kFrom, int... kLane>
INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

template <int kRoundsLeft = __builtin_ctz(kLanes)>
INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Vec next[kLanes];
  UNROLL for (int i = 0; i < kLanes / 2; ++i) {
    next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
    next[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
  }
  UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  if constexpr (kRoundsLeft > 1) transpose<kRoundsLeft - 1>(rows);
}
#endif

// Calls visit(first, count). Whole vectors get a loop of their own, which keeps them in registers.
template <class Visit>
INLINE void each_vector(i64 channels, Visit visit) {
  i64 first = 0;
  for (; first + kLanes <= channels; first += kLanes) visit(first, kLanes);
  if (first < channels) visit(first, channels - first);
}

// Puts one token in each lane, and calls take(channel, vector). A null token(lane) reads as zeros.
template <class Token, class Take>
INLINE void read_lanes(Token token, i64 channels, Take take) {
  each_vector(channels, [&](i64 c, i64 count) __attribute__((always_inline)) {
    Vec block[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const float* from = token(lane);
      block[lane] = from ? load(from + c, count) : Vec{};
    }
    transpose(block);
    UNROLL for (int i = 0; i < kLanes; ++i) if (i < count) take(c + i, block[i]);
  });
}
