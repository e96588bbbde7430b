// A row of keys is seen by several rows of queries. Their weights and gradients wait in rings until the last of them is
// done, so that the keys' gradients are summed in registers and shifted into place once.
#include "neighborhood.h"

namespace {

// The rows of queries that see one row of keys: for each, its factors for that row, and its vector of each channel.
struct Seers {
  const Vec* const* factors;
  const Vec* const* lanes;
  i64 count, window, pitch;

  // row[c][offset + lane] += the sum over them of factors[offset][lane] * lanes[c][lane]
  template <int kChannels = 8>
  INLINE void add_to(float* row, i64 d, i64 from = 0) const {
    for (; from + kChannels <= d; from += kChannels) {
      for (i64 offset = 0; offset < window; ++offset) {
        Vec sum[kChannels] = {};
        for (i64 i = 0; i < count; ++i) {
          const Vec factor = factors[i][offset], *channels = lanes[i] + from;
          UNROLL for (int c = 0; c < kChannels; ++c) sum[c] += factor * channels[c];
        }
        float* to = row + from * pitch + offset;
        UNROLL for (int c = 0; c < kChannels; ++c) store(to + c * pitch, load(to + c * pitch) + sum[c]);
      }
    }
    if constexpr (kChannels > 1) add_to<kChannels / 2>(row, d, from);
  }
};

class GradientWalk : public Walk {
 public:
  GradientWalk(const Extent& extent, const Attended& maps, const Attended& grads, i64 heads,
               const Neighborhoods& settings)
      : Walk(extent, maps, heads, settings),
        grads_(grads),
        kept_(std::min(extent.height, 2 * kernel_ - 1)),
        queries_(kept_ * d_),
        douts_(kept_ * d_),
        all_weights_(kept_ * key_count()),
        dscores_(kept_ * key_count()),
        dbias_((2 * kernel_ - 1) * across_.window),
        row_(d_ * pitch_ / kLanes),
        factors_(kept_),
        channels_(kept_) {}

  // For one column. `dtable` may be null.
  void backward(float* dtable) {
    for (i64 y = 0, done = 0; y < rows(); ++y) {
      through_the_softmax(y);
      for (; done < (y + 1 < rows() ? down_.first_key(y + 1) : rows()); ++done) {
        add_to_keys(done, y, dscores_, queries_, grads_.k);
        add_to_keys(done, y, all_weights_, douts_, grads_.v);
      }
    }
    const float* dbias = dbias_.floats();
    if (dtable) each_bias([=](i64 entry, i64 place) { dtable[entry] += dbias[place]; });
    dbias_.clear();
  }

 private:
  void through_the_softmax(i64 y) {
    const i64 slot = y % kept_, count = key_count();
    Vec *weights = all_weights_ + slot * count, *dscores = dscores_ + slot * count, *dout = douts_ + slot * d_;
    Vec* dbias = dbias_ + first_bias(y);
    const Vec normaliser = softmax(y, queries_ + slot * d_, weights);
    own(grads_.out).read_padded(queries(y), dout, kLanes);
    own(grads_.out).prefetch(queries(y + 1));
    dots(values_, y, dout, nullptr, dscores);
    softmax_backward(weights, normaliser, dscores, count, 1);
    for (i64 key = 0; key < count; ++key) dbias[key] += dscores[key];
    mix(keys_, y, dscores, splat(scale_), lanes_);
    own(grads_.q).write(queries(y), lanes_.floats(), kLanes);
  }

  // `last` is the last row of queries that sees `key_row`.
  void add_to_keys(i64 key_row, i64 last, Buffer& factors, Buffer& lanes, const Tensor& gradient) {
    i64 count = 0;
    for (i64 y = last, slot = last % kept_; y >= 0 && key_row < down_.first_key(y) + down_.window; --y, ++count) {
      factors_[count] = factors + slot * key_count() + (key_row - down_.first_key(y)) * across_.window;
      channels_[count] = lanes + slot * d_;
      slot = (slot ? slot : kept_) - 1;
    }
    const Channels target = own(gradient);
    each_run(key_row, [&](Run run, i64) { target.prefetch(run); });
    row_.clear();
    Seers{factors_.data(), channels_.data(), count, across_.window, pitch_}.add_to(row_.floats(), d_);
    each_run(key_row, [&](Run run, i64 place) { target.add(run, row_.floats() + place, pitch_); });
  }

  const Attended& grads_;
  const i64 kept_;  // rows of queries
  Buffer queries_, douts_, all_weights_, dscores_, dbias_, row_;
  std::vector<const Vec*> factors_, channels_;
};

}  // namespace

// `dtable` must start at zero. It has a table for each image, or is absent.
EXPORT Status neighborhood_attention_backward(const Extent& extent, const Attended& maps, const Attended& grads,
                                              i64 heads, const Neighborhoods& settings, const Tensor& dtable,
                                              i64 threads) {
  if (!all_float32(maps, grads, settings, dtable)) return kWrongElementType;
  return parallel_for(groups_of(maps.q) * heads * extent.images, threads, [&] {
    return [&, walk = GradientWalk(extent, maps, grads, heads, settings),
            zeros = std::vector<float>(extent.per_image())](i64 item) mutable {
      const i64 image = item % extent.images, head = item / extent.images;
      for (const Tensor* sums : {&grads.k, &grads.v}) {  // just before their use, which then finds them in the cache
        head_of(*sums, head, heads).write({extent.token(image, 0, 0), extent.per_image()}, zeros.data(), 0);
      }
      walk.each_column(image, head, [&] { walk.backward(dtable.data ? dtable.at(image, head) : nullptr); });
    };
  });
}
