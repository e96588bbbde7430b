#include "attention.h"

void DenseTile::score(i64 count) {
  count_ = count;
  vectors_ = ceil_div(count, kLanes);
  Vec* query = queries;
  const float factor = scale();
  for (i64 i = 0, size = d * step(); i < size; ++i) query[i] *= factor;
  gemm({keys.floats(), 1, key_pitch}, {queries.floats(), pitch}, {scores.floats(), pitch}, key_count, vectors_, d);
}

void DenseTile::softmax() {
  for (i64 v = 0; v < vectors_; ++v) normalisers_[v] = exponentiate(scores + v, key_count, step());
}

void DenseTile::mix() {
  gemm({values.floats(), key_pitch, 1}, {scores.floats(), pitch}, {mixed.floats(), pitch}, d, vectors_, key_count);
  for (i64 v = 0; v < vectors_; ++v) {
    const Vec normaliser = normalisers_[v];
    for (Vec *x = mixed + v, *end = x + d * step(); x < end; x += step()) *x *= normaliser;
  }
}

void DenseGradientTile::add_to_keys(Buffer& factors, Buffer& from, Buffer& to) {
  Channels(rows_.floats(), row_, d).write({0, count_}, from.floats(), pitch);
  gemm({factors.floats(), pitch, 1}, {rows_.floats(), row_}, {to.floats(), row_}, key_count, row_ / kLanes, count_,
       {true});
}

void DenseGradientTile::backward() {
  gemm({values.floats(), 1, key_pitch}, {mixed.floats(), pitch}, {dscores.floats(), pitch}, key_count, vectors_, d);
  for (i64 v = 0; v < vectors_; ++v) softmax_backward(scores + v, normalisers_[v], dscores + v, key_count, step());
  add_to_keys(scores, mixed, dvalues_);
  add_to_keys(dscores, queries, dkeys_);
  gemm({keys.floats(), key_pitch, 1}, {dscores.floats(), pitch}, {mixed.floats(), pitch}, d, vectors_, key_count);
  Vec* dquery = mixed;
  const float factor = scale();
  for (i64 i = 0, size = d * step(); i < size; ++i) dquery[i] *= factor;
}

void DenseGradientTile::flush() {
  Channels(dkeys_.floats(), row_, d).read({0, key_count}, keys.floats(), key_pitch);
  Channels(dvalues_.floats(), row_, d).read({0, key_count}, values.floats(), key_pitch);
  dkeys_.clear();
  dvalues_.clear();
}
