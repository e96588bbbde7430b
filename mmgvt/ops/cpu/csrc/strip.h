// A strip: up to 64 consecutive tokens of one group, held channel by channel with one token per lane.
// In this layout a norm needs no sums across lanes, and a layer's weights apply as plain scalars.
#pragma once

#include <cmath>

#include "gemm.h"
#include "tokens.h"

constexpr i64 kStep = kStripTokens / kLanes;  // vectors per channel
constexpr i64 kChunk = 96;                    // output channels in flight: they stay in the L1 cache

struct Strip {
  Extent extent;
  i64 group, index, first, count, vectors;

  Strip(Extent extent, i64 group, i64 index)
      : extent(extent),
        group(group),
        index(index),
        first(index * kStripTokens),
        count(std::min(kStripTokens, extent.tokens() - first)),
        vectors(ceil_div(count, kLanes)) {}

  // This group's part of a parameter that stacks `size` values per group; null if it is absent.
  const float* part(const Tensor& parameter, i64 size) const {
    return parameter.data ? parameter.floats() + group * size : nullptr;
  }

  // Calls visit(channel, index) for each vector of a buffer with `channels` channels.
  template <class Visit>
  INLINE void each(i64 channels, Visit visit) const {
    const i64 used = vectors;
    for (i64 c = 0; c < channels; ++c) {
      if (used == kStep) {
        UNROLL for (i64 v = 0; v < kStep; ++v) visit(c, c * kStep + v);
      } else {
        for (i64 v = 0; v < used; ++v) visit(c, c * kStep + v);
      }
    }
  }

  // Calls visit(index) for every kTogether-th vector. The last call of a channel may cover some that are not in use.
  template <class Visit>
  INLINE void each_few(i64 channels, Visit visit) const {
    const i64 used = vectors;
    for (i64 c = 0; c < channels; ++c) {
      for (i64 v = 0; v < used; v += kTogether) visit(c * kStep + v);
    }
  }

  // Calls visit(image, from, to) for each image's run of tokens.
  template <class Visit>
  void each_image(Visit visit) const {
    for (i64 from = 0; from < count;) {
      const i64 image = (first + from) / extent.per_image();
      const i64 to = std::min(count, (image + 1) * extent.per_image() - first);
      visit(image, from, to);
      from = to;
    }
  }

  // Lanes beyond the last token read as zeros.
  void read(const Tensor& t, Vec* out, i64 from, i64 channels) const;
  void write(const Tensor& t, const Vec* in, i64 from, i64 channels) const;
  void read(const Tensor& t, Vec* out) const { read(t, out, 0, channels_of(t)); }
  void write(const Tensor& t, const Vec* in) const { write(t, in, 0, channels_of(t)); }

  // Where a tensor in strips holds this one, from channel `from` on. After the last token, it may hold anything.
  Vec* in_place(const Tensor& t, i64 from) const { return reinterpret_cast<Vec*>(t.at(group, index)) + from * kStep; }

  // Asks for the next strip's memory. One strip is too short for the processor to see a stream in it.
  void prefetch_next(const Tensor& t) const;

  // x = x * factor + shift, with (images, groups, channels) operands. One that is absent is left out.
  void scale(Vec* x, const Tensor& factor, const Tensor& shift = {}) const;

  // x *= mask, with one drop-path factor for each image. It may be absent.
  void drop(Vec* x, i64 channels, const Tensor& mask) const;
  bool is_dropped(const Tensor& mask) const;

  // The sum over each image's tokens goes to row index + image of (strips + images, groups, channels) `sums`.
  void sum_by_image(const Vec* x, const Tensor& sums) const;
};

// Sets (images, groups, channels) `totals` to `factor` times the sum of what `sum_by_image` left.
void add_up_images(Extent extent, const Tensor& sums, const Tensor& totals, float factor);
