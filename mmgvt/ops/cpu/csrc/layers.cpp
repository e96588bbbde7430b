#include "layers.h"

// The vectors go side by side, so that their sums do not wait for one another.
INLINE void Norm::moments(const Vec* in, i64 channels, Vec (&mean)[kStep], Vec (&gain)[kStep]) const {
  for (i64 c = 0; c < channels; ++c) {
    UNROLL for (i64 v = 0; v < kStep; ++v) mean[v] += in[c * kStep + v];
  }
  UNROLL for (i64 v = 0; v < kStep; ++v) mean[v] /= float(channels);
  for (i64 c = 0; c < channels; ++c) {
    UNROLL for (i64 v = 0; v < kStep; ++v) gain[v] += (in[c * kStep + v] - mean[v]) * (in[c * kStep + v] - mean[v]);
  }
  UNROLL for (i64 v = 0; v < kStep; ++v) gain[v] = 1.f / vsqrt(gain[v] / float(channels) + float(eps));
}

void Norm::standardise(const Strip& strip, const Vec* in, Vec* out, i64 channels, Vec* inverse_std) const {
  Vec mean[kStep] = {}, gain[kStep] = {};
  moments(in, channels, mean, gain);
  strip.each(channels, [&](i64 c, i64 i) { out[i] = (in[i] - mean[i - c * kStep]) * gain[i - c * kStep]; });
  std::copy_n(floats(gain), kStripTokens, floats(inverse_std));
}

void Norm::affine(const Strip& strip, const Vec* in, Vec* out, i64 channels) const {
  const float *w = strip.part(weight, channels), *b = strip.part(bias, channels);
  strip.each(channels, [=](i64 c, i64 i) { out[i] = in[i] * w[c] + (b ? b[c] : 0.f); });
}

void Norm::apply(const Strip& strip, const Vec* in, Vec* out, i64 channels) const {
  if (is_fixed) return affine(strip, in, out, channels);
  Vec mean[kStep] = {}, gain[kStep] = {};
  moments(in, channels, mean, gain);
  const float *w = strip.part(weight, channels), *b = strip.part(bias, channels);
  for (i64 c = 0; c < channels; ++c) {
    const float times = w[c], plus = b ? b[c] : 0.f;
    UNROLL for (i64 v = 0; v < kStep; ++v) {
      if (v < strip.vectors) out[c * kStep + v] = (in[c * kStep + v] - mean[v]) * gain[v] * times + plus;
    }
  }
}

void Activation::apply(const Strip& strip, Vec* x, i64 channels) const {
  if (is_gelu) return strip.each_few(channels, [=](i64 i) { gelu<kTogether>(x + i); });
  if (!scale.data) return;
  const float times = *strip.part(scale, 1), plus = *strip.part(bias, 1);
  strip.each(channels, [=](i64, i64 i) { x[i] = vmax(Vec{}, x[i]) * x[i] * times + plus; });
}

void FeedForward::apply(const Strip& strip, const Vec* in, Vec* out, Vec* normed, Vec* z, i64 begin, i64 end,
                        Precision precision) const {
  const Matrix first(strip, fc1, hidden(), precision), second(strip, fc2, width(), precision);
  norm.apply(strip, in, normed, width());
  for (i64 from = begin; from < end; from += kChunk) {
    const i64 count = std::min(kChunk, end - from);
    first.some_outputs(normed, z, from, count);
    activation.apply(strip, z, count);
    second.of_some_inputs(z, out, from, count, begin);
  }
}
