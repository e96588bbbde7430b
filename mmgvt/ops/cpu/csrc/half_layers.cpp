// The two halves of a layer around its mixer. `gate` is the previous block's (images, groups, width) scaling, or
// absent: it is applied as the tokens are read, which saves a pass over memory.
#include "layers.h"

namespace {

// x = scale * x + branch, where `scale` has a value per channel, and may be absent.
void add_branch(const Strip& strip, Vec* x, const Vec* branch, i64 width, const Tensor& scale) {
  const float* factors = strip.part(scale, width);
  if (factors) strip.each(width, [=](i64 c, i64 i) { x[i] *= factors[c]; });
  if (branch) strip.each(width, [=](i64, i64 i) { x[i] += branch[i]; });
}

}  // namespace

// normed = norm(gate * x); out = activation(linear(normed)). Any of the layers and either output may be absent.
EXPORT Status norm_linear(const Extent& extent, const Tensor& x, const Tensor& gate, const Norm& norm,
                          const Tensor& normed, const Linear& linear, const Activation& activation, const Tensor& out,
                          Precision precision, i64 threads) {
  if (!all_float32(x, gate, norm, normed, linear, activation, out)) return kWrongElementType;
  const i64 strips = extent.strips(), width = channels_of(x), outputs = channels_of(out);
  return parallel_for(groups_of(x) * strips, threads, [&] {
    return [&, data = Buffer(width * kStep), result = Buffer(kChunk * kStep)](i64 item) mutable {
      const Strip strip(extent, item / strips, item % strips);
      const Matrix matrix(strip, linear, outputs, precision);
      strip.read(x, data);
      strip.prefetch_next(x);
      strip.scale(data, gate);
      if (norm.weight.data) norm.apply(strip, data, data, width);
      if (normed.data) strip.write(normed, data);
      for (i64 from = 0; from < outputs; from += kChunk) {
        const i64 count = std::min(kChunk, outputs - from);
        // A product that writes in place hides the wait for memory behind its arithmetic.
        Vec* target = is_in_strips(out) ? strip.in_place(out, from) : result;
        matrix.some_outputs(data, target, from, count);
        activation.apply(strip, target, count);
        if (!is_in_strips(out)) strip.write(out, target, from, count);
      }
    };
  });
}

// y = scale1 * gate * x + mask1 * projection(mixed); out = scale2 * y + mask2 * ffn(y); mean = each image's mean of
// out. Only `x` and `out`, which may be the same, must be present. `mixed` is in strips, unless there is no projection.
// `sums` (strips + images, groups, width) is scratch for the mean.
EXPORT Status projection_ffn(const Extent& extent, const Tensor& x, const Tensor& gate, const Tensor& mixed,
                             const Linear& projection, const Tensor& scale1, const Tensor& mask1, const Tensor& y,
                             const FeedForward& ffn, const Tensor& scale2, const Tensor& mask2, const Tensor& out,
                             const Tensor& sums, const Tensor& mean, Precision precision, i64 threads) {
  if (!all_float32(x, gate, mixed, projection, scale1, mask1, y, ffn, scale2, mask2, out, sums, mean)) {
    return kWrongElementType;
  }
  const i64 strips = extent.strips(), width = channels_of(x), size = width * kStep;
  const Status status = parallel_for(groups_of(x) * strips, threads, [&] {
    return [&, shortcut = Buffer(size), branch = Buffer(size), input = Buffer(size),
            chunk = Buffer(kChunk * kStep)](i64 item) mutable {
      const Strip strip(extent, item / strips, item % strips);
      strip.read(x, shortcut);
      strip.prefetch_next(x);
      strip.scale(shortcut, gate);
      if (mixed.data) {
        if (projection.weight.data) {
          Matrix(strip, projection, width, precision).some_outputs(strip.in_place(mixed, 0), branch, 0, width);
        } else {
          strip.read(mixed, branch);
        }
        strip.prefetch_next(mixed);
        strip.drop(branch, width, mask1);
        add_branch(strip, shortcut, branch, width, scale1);
      }
      if (y.data) strip.write(y, shortcut);
      const bool has_ffn = ffn.fc1.weight.data && !strip.is_dropped(mask2);
      if (has_ffn) {
        ffn.apply(strip, shortcut, branch, input, chunk, precision);
        strip.drop(branch, width, mask2);
      }
      add_branch(strip, shortcut, has_ffn ? static_cast<Vec*>(branch) : nullptr, width, scale2);
      strip.write(out, shortcut);
      if (mean.data) strip.sum_by_image(shortcut, sums);
    };
  });
  if (mean.data) add_up_images(extent, sums, mean, 1.f / extent.per_image());
  return status;
}
