#include "neighborhood.h"

namespace {

constexpr i64 kBandRows = 32;  // in one work item

constexpr int kUsualWindow = 7;

// Calls visit(offset, load(row + offset)) for the first kOffsets offsets.
template <int kOffsets, class Visit>
INLINE void each_offset(const float* row, Visit visit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (kOffsets == kUsualWindow) {  // a load that is not aligned takes as long as two products
    const __m256i low = (__m256i)load(row), middle = (__m256i)load(row + 4), high = (__m256i)load(row + 8);
    visit(0, (Vec)low);
    visit(1, (Vec)_mm256_alignr_epi8(middle, low, 4));
    visit(2, load(row + 2));
    visit(3, (Vec)_mm256_alignr_epi8(middle, low, 12));
    visit(4, (Vec)middle);
    visit(5, (Vec)_mm256_alignr_epi8(high, middle, 4));
    visit(6, (Vec)_mm256_alignr_epi8(high, middle, 8));
    return;
  }
#endif
  UNROLL for (int offset = 0; offset < kOffsets; ++offset) visit(offset, load(row + offset));
}

template <int kOffsets = kUsualWindow>
INLINE void dots_of_a_row(const float* row, i64 pitch, i64 d, const Vec* lanes, const Vec* start, Vec* sums, i64 window,
                          i64 offset = 0) {
  for (; offset + kOffsets <= window; offset += kOffsets) {
    Vec sum[kOffsets];
    UNROLL for (int i = 0; i < kOffsets; ++i) sum[i] = start ? start[offset + i] : Vec{};
    const float* channel = row + offset;
    for (i64 c = 0; c < d; ++c, channel += pitch) {
      each_offset<kOffsets>(channel, [&](int i, Vec key) { sum[i] += key * lanes[c]; });
    }
    UNROLL for (int i = 0; i < kOffsets; ++i) sums[offset + i] = sum[i];
  }
  if constexpr (kOffsets > 1) dots_of_a_row<kOffsets - 2>(row, pitch, d, lanes, start, sums, window, offset);
}

// The rows of one neighbourhood in their ring.
struct Rows {
  const float* ring;
  i64 pitch, d, first, count, window;

  INLINE const float* operator[](i64 row) const {
    return ring + (first + row - (first + row >= count) * count) * d * pitch;
  }

  // Adds what the keys of one row give, from `offset` on.
  template <int kOffsets = kUsualWindow>
  INLINE void mix(const float* row, const Vec* weights, Vec* __restrict out, i64 offset = 0) const {
    for (; offset + kOffsets <= window; offset += kOffsets) {
      Vec weight[kOffsets];
      UNROLL for (int i = 0; i < kOffsets; ++i) weight[i] = weights[offset + i];
      for (i64 c = 0; c < d; ++c) {
        Vec sum = out[c];
        each_offset<kOffsets>(row + offset + c * pitch, [&](int i, Vec value) { sum += value * weight[i]; });
        out[c] = sum;
      }
    }
    if constexpr (kOffsets > 1) mix<kOffsets - 2>(row, weights, out, offset);
  }
};

}  // namespace

Walk::Walk(const Extent& extent, const Attended& maps, i64 heads, const Neighborhoods& settings)
    : extent_(extent),
      maps_(maps),
      table_(settings.table),
      heads_(heads),
      kernel_(settings.kernel),
      dilation_(settings.dilation),
      d_(channels_of(maps.q) / heads),
      pitch_(round_up(kLanes + kernel_ + 1, kFloatsPerLine)),
      scale_(1 / std::sqrt(float(d_))),
      down_(extent.height, kernel_),
      across_(extent.width, kernel_),
      keys_(down_.window * d_ * pitch_ / kLanes),
      values_(down_.window * d_ * pitch_ / kLanes),
      bias_((2 * kernel_ - 1) * across_.window),
      lanes_(d_),
      weights_(key_count()) {}

void Walk::begin_column() {
  next_row_ = 0;
  if (queries(0).count < kLanes) {  // no other image's NaN may linger in the lanes that have no query
    keys_.clear();
    values_.clear();
  }
  if (!table_.data) return;
  const float* table = table_.at(head_);
  float* bias = bias_.floats();
  each_bias([=](i64 entry, i64 place) { bias[place] = table[entry]; });
}

void Walk::dots(Buffer& ring, i64 y, const Vec* lanes, const Vec* start, Vec* sums) const {
  const Rows rows{ring.floats(), pitch_, d_, down_.first_key(y) % down_.window, down_.window, across_.window};
  for (i64 row = 0, key = 0; row < rows.count; ++row, key += rows.window) {
    dots_of_a_row(rows[row], rows.pitch, rows.d, lanes, start ? start + key : nullptr, sums + key, rows.window);
  }
}

void Walk::mix(Buffer& ring, i64 y, const Vec* weights, Vec factor, Vec* out) const {
  const Rows rows{ring.floats(), pitch_, d_, down_.first_key(y) % down_.window, down_.window, across_.window};
  for (i64 c = 0; c < rows.d; ++c) out[c] = Vec{};
  for (i64 row = 0; row < rows.count; ++row) rows.mix(rows[row], weights + row * rows.window, out);
  for (i64 c = 0; c < rows.d; ++c) out[c] *= factor;
}

Vec Walk::softmax(i64 y, Vec* query, Vec* weights) {
  const Channels q = own(maps_.q), k = own(maps_.k), v = own(maps_.v);
  const i64 first = down_.first_key(y);
  for (next_row_ = std::max(next_row_, first); next_row_ < first + down_.window; ++next_row_) {
    const i64 slot = next_row_ % down_.window * d_ * pitch_;
    each_run(next_row_, [&](Run run, i64 place) {
      k.read(run, keys_.floats() + slot + place, pitch_);
      v.read(run, values_.floats() + slot + place, pitch_);
    });
  }
  q.read_padded(queries(y), query, kLanes);
  const float scale = scale_;
  for (i64 c = 0, d = d_; c < d; ++c) query[c] *= scale;
  const Run next_keys = run(next_row_, std::min(x_ + kLanes + across_.before, across_.length) - 1, 1);
  k.prefetch(next_keys);
  dots(keys_, y, query, bias_ + first_bias(y), weights);
  v.prefetch(next_keys);
  const Vec normaliser = exponentiate(weights, key_count(), 1);
  q.prefetch(queries(y + 1));
  return normaliser;
}

void Walk::forward(i64 y) {
  const Vec normaliser = softmax(y, lanes_, weights_);
  mix(values_, y, weights_, normaliser, lanes_);
  own(maps_.out).write(queries(y), lanes_.floats(), kLanes);
}

// `out` may be `q`.
EXPORT Status neighborhood_attention(const Extent& extent, const Attended& maps, i64 heads,
                                     const Neighborhoods& settings, i64 threads) {
  if (!all_float32(maps, settings)) return kWrongElementType;
  const i64 bands = ceil_div(ceil_div(extent.height, settings.dilation), kBandRows);
  return parallel_for(groups_of(maps.q) * heads * extent.images * bands, threads, [&] {
    return [&, walk = Walk(extent, maps, heads, settings)](i64 item) mutable {
      const i64 band = item % bands;
      walk.each_column(item / bands % extent.images, item / bands / extent.images, [&] {
        for (i64 y = walk.rows() * band / bands; y < walk.rows() * (band + 1) / bands; ++y) walk.forward(y);
      });
    };
  });
}
