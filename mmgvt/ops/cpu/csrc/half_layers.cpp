// The two halves of a layer around its mixer. `gate` is the previous block's (images, groups, width) scaling, or
// absent: it is applied as the tokens are read, which saves a pass over memory.
#include "layers.h"

namespace {

constexpr i64 kItemsPerThread = 4;  // enough to keep every thread busy to the end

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
  // With few strips, the threads share out the output channels too.
  const i64 items = groups_of(x) * strips, chunks = out.data ? ceil_div(outputs, kChunk) : 0;
  const i64 parts = threads == 1 ? 1 : std::max<i64>(1, std::min(chunks, ceil_div(kItemsPerThread * threads, items)));
  return parallel_for(parts * items, threads, [&] {
    return [&, data = Buffer(width * kStep), result = Buffer(kChunk * kStep)](i64 item) mutable {
      const Strip strip(extent, item % items / strips, item % strips);
      const i64 part = item / items;
      const Matrix matrix(strip, linear, outputs, precision);
      strip.read(x, data);
      strip.prefetch_next(x);
      strip.scale(data, gate);
      if (norm.weight.data) norm.apply(strip, data, data, width);
      if (normed.data && part == 0) strip.write(normed, data);
      for (i64 chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; ++chunk) {
        const i64 from = chunk * kChunk;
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
// `sums` (strips + images, groups, width) is scratch for the mean. With `shares` (1 + parts, groups * strips, width,
// 64) as scratch, each strip's projection and FFN are computed in that many parts, so that few strips fill many
// threads.
EXPORT Status projection_ffn(const Extent& extent, const Tensor& x, const Tensor& gate, const Tensor& mixed,
                             const Linear& projection, const Tensor& scale1, const Tensor& mask1, const Tensor& y,
                             const FeedForward& ffn, const Tensor& scale2, const Tensor& mask2, const Tensor& out,
                             const Tensor& sums, const Tensor& mean, const Tensor& shares, Precision precision,
                             i64 threads) {
  if (!all_float32(x, gate, mixed, projection, scale1, mask1, y, ffn, scale2, mask2, out, sums, mean, shares)) {
    return kWrongElementType;
  }
  const i64 strips = extent.strips(), items = groups_of(x) * strips, width = channels_of(x), size = width * kStep;
  const i64 parts = shares.data ? shares.size[0] - 1 : 0;
  const auto strip_of = [&](i64 item) { return Strip(extent, item % items / strips, item % strips); };
  const auto share = [&](i64 index, i64 item) { return reinterpret_cast<Vec*>(shares.at(index, item % items)); };
  const auto has_ffn = [&](const Strip& strip) { return ffn.fc1.weight.data && !strip.is_dropped(mask2); };
  const auto project = [&](const Strip& strip, Vec* branch, i64 from, i64 end) {
    const Matrix matrix(strip, projection, width, precision);
    matrix.some_outputs(strip.in_place(mixed, 0), branch + from * kStep, from, end - from);
  };
  const auto mixer_half = [&](const Strip& strip, i64 item, Vec* shortcut, Vec* branch) {
    strip.read(x, shortcut);
    strip.prefetch_next(x);
    strip.scale(shortcut, gate);
    if (!mixed.data) return;
    if (!projection.weight.data) {
      strip.read(mixed, branch);
    } else if (parts) {
      strip.each(width, [=, projected = share(0, item)](i64, i64 i) { branch[i] = projected[i]; });
    } else {
      project(strip, branch, 0, width);
    }
    strip.prefetch_next(mixed);
    strip.drop(branch, width, mask1);
    add_branch(strip, shortcut, branch, width, scale1);
  };

  if (parts && projection.weight.data) {
    parallel_for(parts * items, threads, [&] {
      return [&](i64 item) {
        const i64 part = item / items;
        project(strip_of(item), share(0, item), width * part / parts, width * (part + 1) / parts);
      };
    });
  }
  Status status = kOk;
  if (parts) {
    status = parallel_for(parts * items, threads, [&] {
      return [&, shortcut = Buffer(size), input = Buffer(size), chunk = Buffer(kChunk * kStep)](i64 item) mutable {
        const Strip strip = strip_of(item);
        if (!has_ffn(strip)) return;
        const i64 part = item / items, begin = ffn.hidden() * part / parts, end = ffn.hidden() * (part + 1) / parts;
        mixer_half(strip, item, shortcut, input);
        ffn.apply(strip, shortcut, share(1 + part, item), input, chunk, begin, end, precision);
      };
    });
  }
  if (status != kOk) return status;
  status = parallel_for(items, threads, [&] {
    return [&, shortcut = Buffer(size), branch = Buffer(size), input = Buffer(parts ? 0 : size),
            chunk = Buffer(parts ? 0 : kChunk * kStep)](i64 item) mutable {
      const Strip strip = strip_of(item);
      mixer_half(strip, item, shortcut, branch);
      if (y.data) strip.write(y, shortcut);
      if (has_ffn(strip)) {
        if (parts) {
          branch.clear();
          for (i64 part = 0; part < parts; ++part) add_branch(strip, branch, share(1 + part, item), width, {});
        } else {
          ffn.apply(strip, shortcut, branch, input, chunk, 0, ffn.hidden(), precision);
        }
        strip.drop(branch, width, mask2);
      }
      add_branch(strip, shortcut, has_ffn(strip) ? static_cast<Vec*>(branch) : nullptr, width, scale2);
      strip.write(out, shortcut);
      if (mean.data) strip.sum_by_image(shortcut, sums);
    };
  });
  if (mean.data) add_up_images(extent, sums, mean, 1.f / extent.per_image());
  return status;
}
