#include "strip.h"

namespace {

// Which lanes of vector `v` hold the tokens from `from` up to `to`.
INLINE Ints lanes_between(i64 v, i64 from, i64 to) {
  const Ints token = lane_numbers() + int(v * kLanes);
  return (token >= int(from)) & (token < int(to));
}

// x = x * factors[c * step] + shifts[c], for the tokens from `from` up to `to`.
INLINE void scale_tokens(Vec* x, i64 channels, i64 from, i64 to, const float* factors, i64 step, const float* shifts) {
  for (i64 v = from / kLanes; v < ceil_div(to, kLanes); ++v) {
    const Ints is_own = lanes_between(v, from, to);
    for (i64 c = 0; c < channels; ++c) {
      const Vec own = x[c * kStep + v];
      x[c * kStep + v] = is_own ? own * (factors ? factors[c * step] : 1.f) + (shifts ? shifts[c] : 0.f) : own;
    }
  }
}

}  // namespace

void Strip::read(const Tensor& t, Vec* out, i64 from, i64 channels) const {
  Channels(t, group, from, channels).read_padded({first, count}, out, kStripTokens);
}

void Strip::write(const Tensor& t, const Vec* in, i64 from, i64 channels) const {
  Channels(t, group, from, channels).write({first, count}, floats(in), kStripTokens);
}

void Strip::prefetch_next(const Tensor& t) const {
  const Run next{first + count, std::min(kStripTokens, extent.tokens() - first - count)};
  if (!t.data || !next.count) return;
  if (is_in_strips(t)) return read_ahead(t.at(group, index + 1), channels_of(t) * kStripTokens);
  Channels(t, group, 0, channels_of(t)).prefetch(next);
}

void Strip::scale(Vec* x, const Tensor& factor, const Tensor& shift) const {
  if (!factor.data && !shift.data) return;
  const i64 channels = channels_of(factor.data ? factor : shift);
  each_image([&](i64 image, i64 from, i64 to) {
    const float* factors = factor.data ? factor.at(image, group) : nullptr;
    const float* shifts = shift.data ? shift.at(image, group) : nullptr;
    if (to - from < kStripTokens) return scale_tokens(x, channels, from, to, factors, 1, shifts);
    for (i64 c = 0; c < channels; ++c) {
      const float times = factors ? factors[c] : 1.f, plus = shifts ? shifts[c] : 0.f;
      UNROLL for (i64 v = 0; v < kStep; ++v) x[c * kStep + v] = x[c * kStep + v] * times + plus;
    }
  });
}

void Strip::drop(Vec* x, i64 channels, const Tensor& mask) const {
  if (!mask.data) return;
  each_image([&](i64 image, i64 from, i64 to) { scale_tokens(x, channels, from, to, mask.at(image), 0, nullptr); });
}

bool Strip::is_dropped(const Tensor& mask) const {
  bool is_kept = !mask.data;
  if (mask.data) each_image([&](i64 image, i64, i64) { is_kept |= *mask.at(image) != 0; });
  return !is_kept;
}

void Strip::sum_by_image(const Vec* x, const Tensor& sums) const {
  each_image([&](i64 image, i64 from, i64 to) {
    each_vector(channels_of(sums), [&](i64 c, i64 some) __attribute__((always_inline)) {
      Vec block[kLanes] = {};
      for (i64 v = from / kLanes; v < ceil_div(to, kLanes); ++v) {
        const Ints is_own = lanes_between(v, from, to);
        UNROLL for (int i = 0; i < kLanes; ++i) block[i] +=
            i < some ? (Vec)((Ints)x[(c + i) * kStep + v] & is_own) : Vec{};
      }
      transpose(block);
      UNROLL for (int i = 1; i < kLanes; ++i) block[0] += block[i];
      store(sums.at(index + image, group) + c, block[0], some);
    });
  });
}

void add_up_images(Extent extent, const Tensor& sums, const Tensor& totals, float factor) {
  const i64 channels = channels_of(totals), tokens = extent.per_image();
  for (i64 image = 0; image < extent.images; ++image) {
    for (i64 group = 0; group < totals.size[1]; ++group) {
      float* total = totals.at(image, group);
      std::fill_n(total, channels, 0.f);
      for (i64 index = image * tokens / kStripTokens; index * kStripTokens < (image + 1) * tokens; ++index) {
        const float* sum = sums.at(index + image, group);
        for (i64 c = 0; c < channels; ++c) total[c] += sum[c] * factor;
      }
    }
  }
}
