// What every kind of attention is given, and the attention of a few queries to a list of keys.
#pragma once

#include <cmath>

#include "gemm.h"
#include "tokens.h"

// Maps whose channels are `heads` heads in each group, or their gradients. Mirrored in interface.py.
struct Attended {
  Tensor q, k, v, out;

  bool is_float32() const { return all_float32(q, k, v, out); }
};

// Turns `count` scores, `step` vectors apart, into exp(score - their maximum). Returns 1 / the sum of those.
INLINE Vec exponentiate(Vec* scores, i64 count, i64 step) {
  Vec even = scores[0], odd = scores[(count - 1) * step], total{};
  for (i64 key = 1; key + 1 < count; key += 2) {
    even = vmax(even, scores[key * step]);
    odd = vmax(odd, scores[(key + 1) * step]);
  }
  const Vec peak = vmax(odd, even);
  for (; count >= kTogether; count -= kTogether, scores += kTogether * step) {
    Vec some[kTogether];
    UNROLL for (int i = 0; i < kTogether; ++i) some[i] = scores[i * step] - peak;
    exp_negative(some);
    UNROLL for (int i = 0; i < kTogether; ++i) total += scores[i * step] = some[i];
  }
  for (i64 i = 0; i < count * step; i += step) total += scores[i] = exp_negative(scores[i] - peak);
  return 1.f / total;
}

// From the result of `exponentiate` to the weights, and from their gradients to those of the scores, in place.
INLINE void softmax_backward(Vec* weights, Vec normaliser, Vec* grads, i64 count, i64 step) {
  Vec mean{};
  for (i64 i = 0; i < count * step; i += step) mean += (weights[i] *= normaliser) * grads[i];
  for (i64 i = 0; i < count * step; i += step) grads[i] = weights[i] * (grads[i] - mean);
}

// One head's keys and values, and a tile of queries with one in each lane. The caller fills the public buffers, which
// hold their tokens channel by channel.
class DenseTile {
 public:
  DenseTile(i64 head_size, i64 key_count, i64 most_queries)
      : d(head_size),
        key_count(key_count),
        key_pitch(round_up(key_count, kFloatsPerLine) | kFloatsPerLine),  // an odd number of lines
        pitch(round_up(most_queries, kLanes)),
        keys(d * key_pitch / kLanes),
        values(d * key_pitch / kLanes),
        queries(d * pitch / kLanes),
        mixed(d * pitch / kLanes),
        scores(key_count * pitch / kLanes),
        normalisers_(pitch / kLanes) {}

  // Sets `scores`, to which the caller may add. The lanes after `count` queries must be zero.
  void score(i64 count);
  void softmax();
  void mix();

  const i64 d, key_count, key_pitch, pitch;
  Buffer keys, values, queries, mixed, scores;

 protected:
  i64 step() const { return pitch / kLanes; }
  float scale() const { return 1 / std::sqrt(float(d)); }

  i64 count_ = 0, vectors_ = 0;
  Buffer normalisers_;
};

class DenseGradientTile : public DenseTile {
 public:
  DenseGradientTile(i64 head_size, i64 key_count, i64 most_queries)
      : DenseTile(head_size, key_count, most_queries),
        dscores(key_count * step()),
        row_(round_up(d, kLanes)),
        rows_(pitch * row_ / kLanes),
        dkeys_(key_count * row_ / kLanes),
        dvalues_(key_count * row_ / kLanes) {}

  // Follows `softmax`. `mixed` holds the output's gradient, and receives that of the queries.
  void backward();

  // The gradients that `backward` has gathered replace `keys` and `values`.
  void flush();

  Buffer dscores;

 private:
  // to[key] += the sum over the queries of factors[key][query] * from[query]
  void add_to_keys(Buffer& factors, Buffer& from, Buffer& to);

  const i64 row_;
  Buffer rows_, dkeys_, dvalues_;
};
