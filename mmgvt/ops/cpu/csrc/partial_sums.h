// The gradient of a parameter is a sum over all tokens. Each share of the strips makes a partial sum of its own, in a
// (shares, groups, ...) tensor, and Python adds those up. So no result depends on the number of threads.
#pragma once

#include "strip.h"

struct Share {
  i64 group, index, first, end;  // the last two count strips

  Share(i64 item, i64 shares, i64 strips)
      : group(item / shares),
        index(item % shares),
        first(strips * index / shares),
        end(strips * (index + 1) / shares) {}

  float* of(const Tensor& partial) const { return partial.at(index, group); }
};

// The sum of each channel, kept in lanes until the share ends.
class ChannelSums {
 public:
  explicit ChannelSums(i64 channels) : channels_(channels), sums_(channels) {}

  // Adds term(i) for each vector i of `count` channels, the first of which is channel `from`.
  template <class Term>
  INLINE void add(const Strip& strip, i64 from, i64 count, Term term) {
    for (i64 c = 0; c < count; ++c) {
      Vec sum = sums_[from + c];
      for (i64 v = 0; v < strip.vectors; ++v) sum += term(c * kStep + v);
      sums_[from + c] = sum;
    }
  }

  void flush(const Share& share, const Tensor& partial) {
    for (i64 c = 0; partial.data && c < channels_; ++c) share.of(partial)[c] = lane_sum(sums_[c]);
    sums_.clear();
  }

 private:
  i64 channels_;
  Buffer sums_;
};

// Sums outer products over the tokens. The gradient's rows are `columns` rounded up to kRowAlignment.
class OuterProducts {
 public:
  OuterProducts(i64 columns, Precision precision)
      : columns_(columns),
        length_(round_up(columns, kRowAlignment)),
        pitch_(length_ + kFloatsPerLine),  // so that the rows fall in different sets of the cache
        precision_(precision),
        rows_(kStripTokens * pitch_ / kLanes) {}

  void set_columns(const Strip& strip, const Vec* x) {
    Channels(rows_.floats(), pitch_, columns_).write({0, strip.count}, floats(x), kStripTokens);
  }

  // Rows `from` to `from + count` of the gradient get the products with the channels of `x`.
  void add(const Strip& strip, const Vec* x, i64 from, i64 count, float* gradient, bool is_first) {
    gemm({floats(x), kStripTokens, 1}, {rows_.floats(), pitch_}, {gradient + from * length_, length_}, count,
         length_ / kLanes, strip.count, {!is_first}, precision_);
  }

 private:
  i64 columns_, length_, pitch_;
  Precision precision_;
  Buffer rows_;
};
