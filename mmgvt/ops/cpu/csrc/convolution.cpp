// The strided convolutions of tokenizers and downsamplers, on contiguous (images, height, width, channels) maps.
// `extent` is the output's. Beyond the input, on every side, lie zeros.
#include "layers.h"
#include "partial_sums.h"

// Mirrored in interface.py.
struct Patches {
  i64 side, stride, padding;
};

namespace {

// Where each patch of a strip begins in the input.
struct Corners {
  i64 image[kStripTokens], y[kStripTokens], x[kStripTokens];

  Corners(const Strip& strip, const Patches& patches) {
    for (i64 i = 0; i < strip.vectors * kLanes; ++i) {
      const i64 token = strip.first + std::min(i, strip.count - 1), row = token / strip.extent.width;
      image[i] = row / strip.extent.height;
      y[i] = row % strip.extent.height * patches.stride - patches.padding;
      x[i] = token % strip.extent.width * patches.stride - patches.padding;
    }
  }
};

// For each tap, each token's pixel; null in the padding.
void find_pixels(const Tensor& map, const Strip& strip, const Patches& patches, const float** pixels) {
  const Corners corners(strip, patches);
  for (i64 down = 0; down < patches.side; ++down) {
    for (i64 across = 0; across < patches.side; ++across, pixels += kStripTokens) {
      for (i64 i = 0; i < strip.vectors * kLanes; ++i) {
        const i64 y = corners.y[i] + down, x = corners.x[i] + across;
        const bool is_inside = y >= 0 && y < map.size[1] && x >= 0 && x < map.size[2];
        pixels[i] = is_inside ? map.at(corners.image[i], y) + x * map.size[3] : nullptr;
      }
    }
  }
}

// Floats `from` to `from + count` of row `down` of patch i, in which a pixel's channels follow one another.
INLINE void read_patch_row(const Tensor& map, const Corners& corners, i64 i, i64 down, i64 from, i64 count, float* to) {
  const i64 y = corners.y[i] + down, first = corners.x[i] * map.size[3] + from, length = map.size[2] * map.size[3];
  const float* row = map.at(corners.image[i], y);
  if (y < 0 || y >= map.size[1]) {
    std::fill_n(to, count, 0.f);
  } else if (first >= 0 && first + count <= length) {
    each_vector(count, [=](i64 j, i64 some) { store(to + j, load(row + first + j, some)); });
    prefetch(row + first + count, count);
  } else {
    for (i64 j = 0; j < count; ++j) to[j] = first + j >= 0 && first + j < length ? row[first + j] : 0.f;
  }
}

}  // namespace

// out = norm(convolution(x)), as (tokens, 1, channels). The weight is (channels, inputs * side * side), in torch's
// order, and the norm may be absent.
EXPORT Status convolution(const Extent& extent, const Tensor& x, const Patches& patches, const Linear& layer,
                          const Norm& norm, const Tensor& out, Precision precision, i64 threads) {
  if (!all_float32(x, layer, norm, out)) return kWrongElementType;
  const i64 inputs = x.size[3], outputs = channels_of(out), taps = patches.side * patches.side;
  const i64 at_once = std::min<i64>(inputs, kFloatsPerLine);
  return parallel_for(extent.strips(), threads, [&] {
    return [&, pixels = std::vector<const float*>(taps * kStripTokens), chunk = Buffer(at_once * taps * kStep),
            result = Buffer(outputs * kStep)](i64 item) mutable {
      const Strip strip(extent, 0, item);
      find_pixels(x, strip, patches, pixels.data());
      for (i64 from = 0; from < inputs; from += at_once) {
        const i64 count = std::min(at_once, inputs - from);
        for (i64 i = 0; i < taps * kStep; ++i) {
          if (i % kStep >= strip.vectors) continue;
          const float* const* own = pixels.data() + i * kLanes;
          Vec* to = chunk + i;
          read_lanes([=](int lane) { return own[lane] ? own[lane] + from : nullptr; }, count,
                     [=](i64 c, Vec values) { to[c * taps * kStep] = values; });
        }
        Matrix(strip, layer, outputs, precision).of_some_inputs(chunk, result, from * taps, count * taps);
      }
      if (norm.weight.data) norm.apply(strip, result, result, outputs);
      strip.write(out, result);
    };
  });
}

// `grad` is (tokens, 1, channels). The partial sums are (shares, side, channels, side * inputs rounded up to
// kRowAlignment): each row of the patch stands in the place of a group.
EXPORT Status convolution_weight_grad(const Extent& extent, const Tensor& grad, const Tensor& x, const Patches& patches,
                                      const Tensor& dweight, Precision precision, i64 threads) {
  if (!all_float32(grad, x, dweight)) return kWrongElementType;
  constexpr i64 kColumns = 64, kMostOutputs = 256;
  const i64 outputs = channels_of(grad), length = patches.side * x.size[3], pitch = dweight.size[3];
  const i64 shares = dweight.size[0], parts = ceil_div(outputs, kMostOutputs);
  return parallel_for(patches.side * shares * parts, threads, [&] {
    return [&, rows = Buffer(kColumns * kStep), grads = Buffer(kMostOutputs * kStep)](i64 item) mutable {
      const Share share(item / parts, shares, extent.strips());
      const i64 first = item % parts * kMostOutputs, some = std::min(kMostOutputs, outputs - first);
      for (i64 index = share.first; index < share.end; ++index) {
        const Strip strip(extent, 0, index);
        const Corners corners(strip, patches);
        strip.read(grad, grads, first, some);
        for (i64 from = 0; from < length; from += kColumns) {
          const i64 count = std::min(kColumns, length - from);
          for (i64 i = 0; i < strip.count; ++i) {
            read_patch_row(x, corners, i, share.group, from, count, rows.floats() + i * kColumns);
          }
          gemm({grads.floats(), kStripTokens, 1}, {rows.floats(), kColumns},
               {share.of(dweight) + first * pitch + from, pitch}, some, ceil_div(count, kLanes), strip.count,
               {index > share.first}, precision);
        }
      }
    };
  });
}
