// A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3): 36 products give 16 outputs, where the plain way takes 144.
// It serves the toolboxes' necks and heads, with the channels in the lanes.
#include "gemm.h"
#include "runtime.h"

namespace {

constexpr int kTile = 4, kSide = kTile + 2, kPoints = kSide * kSide;
constexpr i64 kMostTiles = 128, kMostInputs = 512;  // in one work item, and in one product

// The three transforms along one axis, at the points 0, 1, -1, 2, -2 and infinity.

INLINE void transform_weights(const Vec (&g)[3], Vec (&out)[kSide]) {
  const Vec ends = g[0] + g[2], weighted = g[0] * (1.f / 24) + g[2] * (1.f / 6);
  out[0] = g[0] * 0.25f;
  out[1] = (ends + g[1]) * (-1.f / 6);
  out[2] = (ends - g[1]) * (-1.f / 6);
  out[3] = weighted + g[1] * (1.f / 12);
  out[4] = weighted - g[1] * (1.f / 12);
  out[5] = g[2];
}

INLINE void transform_inputs(const Vec (&d)[kSide], Vec (&out)[kSide]) {
  const Vec even = d[4] - 4.f * d[2], odd = d[3] - 4.f * d[1], far_even = d[4] - d[2], far_odd = 2.f * (d[3] - d[1]);
  out[0] = 4.f * d[0] - 5.f * d[2] + d[4];
  out[1] = even + odd;
  out[2] = even - odd;
  out[3] = far_even + far_odd;
  out[4] = far_even - far_odd;
  out[5] = 4.f * d[1] - 5.f * d[3] + d[5];
}

INLINE void transform_outputs(const Vec (&m)[kSide], Vec (&out)[kTile]) {
  const Vec even = m[1] + m[2], odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
  out[0] = m[0] + even + far_even;
  out[1] = odd + 2.f * far_odd;
  out[2] = even + 4.f * far_even;
  out[3] = odd + 8.f * far_odd + m[5];
}

// The transpose of `transform_outputs`.
INLINE void transform_output_grads(const Vec (&g)[kTile], Vec (&out)[kSide]) {
  const Vec even = g[0] + g[2], odd = g[1] + g[3], far_even = g[0] + 4.f * g[2], far_odd = 2.f * g[1] + 8.f * g[3];
  out[0] = g[0];
  out[1] = even + odd;
  out[2] = even - odd;
  out[3] = far_even + far_odd;
  out[4] = far_even - far_odd;
  out[5] = g[3];
}

// Applies `transform` along both axes of read(y, x), and hands the results to write(y, x, vector).
template <int kIn, int kOut, void (&transform)(const Vec (&)[kIn], Vec (&)[kOut]), class Read, class Write>
INLINE void along_both_axes(Read read, Write write) {
  Vec half[kIn][kOut], line[kIn], result[kOut];
  for (int y = 0; y < kIn; ++y) {
    UNROLL for (int x = 0; x < kIn; ++x) line[x] = read(y, x);
    transform(line, half[y]);
  }
  for (int x = 0; x < kOut; ++x) {
    UNROLL for (int y = 0; y < kIn; ++y) line[y] = half[y][x];
    transform(line, result);
    UNROLL for (int y = 0; y < kOut; ++y) write(y, x, result[y]);
  }
}

// The pixels of one tile of a (images, height, width, channels) map, from its corner on. Those beyond the map are null.
struct Tile {
  const Tensor& map;
  i64 image, top, left;

  Tile(const Tensor& map, i64 index) : map(map) {
    const i64 down = ceil_div(map.size[1], kTile), across = ceil_div(map.size[2], kTile);
    image = index / across / down;
    top = index / across % down * kTile;
    left = index % across * kTile;
  }

  INLINE float* pixel(i64 y, i64 x) const {
    const bool is_inside = top + y >= 0 && top + y < map.size[1] && left + x >= 0 && left + x < map.size[2];
    return is_inside ? map.at(image, top + y) + (left + x) * map.stride[2] : nullptr;
  }
};

i64 tiles_of(const Tensor& map) { return map.size[0] * ceil_div(map.size[1], kTile) * ceil_div(map.size[2], kTile); }

// Transforms `count` channels of a tile, from channel `first` on. Point p goes to `to + p * pitch`.
template <int kIn, void (&transform)(const Vec (&)[kIn], Vec (&)[kSide])>
INLINE void transform_tile(const Tile& tile, i64 first, i64 count, float* to, i64 pitch) {
  constexpr int kBorder = (kIn - kTile) / 2;
  const float* pixels[kIn * kIn];
  for (int i = 0; i < kIn * kIn; ++i) pixels[i] = tile.pixel(i / kIn - kBorder, i % kIn - kBorder);
  each_vector(count, [&](i64 c, i64 some) __attribute__((always_inline)) {
    along_both_axes<kIn, kSide, transform>(
        [&](int y, int x) { return pixels[y * kIn + x] ? load(pixels[y * kIn + x] + first + c, some) : Vec{}; },
        [&](int y, int x, Vec v) { store(to + (y * kSide + x) * pitch + c, v); });
  });
}

}  // namespace

// From (outputs, inputs, 9) weights to (panels, 36, inputs, 64).
EXPORT Status winograd_weights(const Tensor& weight, const Tensor& out, i64 threads) {
  if (!all_float32(weight, out)) return kWrongElementType;
  constexpr i64 kInputs = 16, kTaps = 9, kVectors = kPanel / kLanes;
  const i64 outputs = weight.size[0], inputs = weight.size[1], parts = ceil_div(inputs, kInputs);
  return parallel_for(out.size[0] * parts, threads, [&] {
    return [&, taps = Buffer(kInputs * kTaps * kVectors)](i64 item) mutable {
      const i64 panel = item / parts, from = item % parts * kInputs, count = std::min(kInputs, inputs - from);
      for (i64 v = 0; v < kVectors; ++v) {
        const i64 first = panel * kPanel + v * kLanes, some = std::clamp<i64>(outputs - first, 0, kLanes);
        read_lanes([&](int lane) { return lane < some ? weight.at(first + lane, from) : nullptr; }, count * kTaps,
                   [&](i64 tap, Vec x) { taps[tap * kVectors + v] = x; });
      }
      for (i64 c = 0; c < count; ++c) {
        for (i64 v = 0; v < kVectors; ++v) {
          along_both_axes<3, kSide, transform_weights>(
              [&](int y, int x) { return taps[(c * kTaps + y * 3 + x) * kVectors + v]; },
              [&](int y, int x, Vec u) { store(out.at(panel, y * kSide + x) + (from + c) * kPanel + v * kLanes, u); });
        }
      }
    };
  });
}

// out = convolution(x) + bias, and then ReLU if it `rectifies`. The bias may be absent.
EXPORT Status winograd(const Tensor& x, const Tensor& weights, const Tensor& bias, i64 rectifies, const Tensor& out,
                       i64 threads) {
  if (!all_float32(x, weights, bias, out)) return kWrongElementType;
  const i64 inputs = x.size[3], outputs = out.size[3], panels = weights.size[0];
  const i64 tiles = tiles_of(x);
  const i64 items = std::min(tiles, round_up(ceil_div(tiles, kMostTiles), threads)), most = ceil_div(tiles, items);
  // Rows and matrices are an odd number of lines long, so that they fall in different sets of the cache.
  const i64 at_once = std::min(kMostInputs, inputs), pitch = round_up(at_once, kFloatsPerLine) | kFloatsPerLine;
  const i64 in_size = most * pitch | kFloatsPerLine, out_size = most * kPanel + kFloatsPerLine;
  return parallel_for(items, threads, [&] {
    float* left = scratch(kPoints * (in_size + panels * out_size));
    return [&, left, sums = left + kPoints * in_size](i64 item) {
      const i64 first = tiles * item / items, count = tiles * (item + 1) / items - first;
      for (i64 from = 0; from < inputs; from += at_once) {
        const i64 depth = std::min(at_once, inputs - from);
        for (i64 i = 0; i < count; ++i) {
          transform_tile<kSide, transform_inputs>(Tile(x, first + i), from, depth, left + i * pitch, in_size);
        }
        for (i64 point = 0; point < kPoints; ++point) {
          for (i64 panel = 0; panel < panels; ++panel) {
            const i64 vectors = ceil_div(std::min(kPanel, outputs - panel * kPanel), kLanes);
            const bool is_last = panel + 1 == panels;
            read_ahead(weights.at(is_last ? 0 : panel + 1, point + is_last) + from * kPanel, depth * kPanel, true);
            gemm({left + point * in_size, pitch, 1}, {weights.at(panel, point) + from * kPanel, kPanel},
                 {sums + (panel * kPoints + point) * out_size, kPanel}, count, vectors, depth, {from > 0});
          }
        }
      }
      for (i64 panel = 0; panel < panels; ++panel) {
        for (i64 i = 0; i < count; ++i) {
          const Tile tile(out, first + i);
          const float* from = sums + panel * kPoints * out_size + i * kPanel;
          each_vector(std::min(kPanel, outputs - panel * kPanel), [&](i64 c, i64 some) __attribute__((always_inline)) {
            const Vec shift = bias.data ? load(bias.at(panel * kPanel + c), some) : Vec{};
            const Vec floor = rectifies ? Vec{} : splat(kMinusInfinity);
            along_both_axes<kSide, kTile, transform_outputs>(
                [&](int y, int x) { return load(from + (y * kSide + x) * out_size + c); },
                [&](int y, int x, Vec v) {
                  if (float* to = tile.pixel(y, x)) store(to + panel * kPanel + c, vmax(floor, v + shift), some);
                });
          });
        }
      }
    };
  });
}

// The gradient of the transformed weights, as (panels, 36, inputs, 64) `sums`. `left` and `right` are scratch for the
// transforms of `x` and of `grad`: (panels of their channels, 36, some tiles, 64).
EXPORT Status winograd_weight_grad(const Tensor& x, const Tensor& grad, const Tensor& left, const Tensor& right,
                                   const Tensor& sums, i64 threads) {
  if (!all_float32(x, grad, left, right, sums)) return kWrongElementType;
  const i64 inputs = x.size[3], outputs = grad.size[3], tiles = tiles_of(x);
  const auto in_panel = [](i64 panel, i64 channels) { return std::min(kPanel, channels - panel * kPanel); };
  for (i64 first = 0; first < tiles; first += left.size[2]) {
    const i64 count = std::min(left.size[2], tiles - first);
    parallel_for((left.size[0] + right.size[0]) * count, threads, [&] {
      return [&](i64 item) {
        const i64 i = item % count, panel = item / count, output_panel = panel - left.size[0];
        if (output_panel < 0) {
          transform_tile<kSide, transform_inputs>(Tile(x, first + i), panel * kPanel, in_panel(panel, inputs),
                                                  left.at(panel) + i * kPanel, left.stride[1]);
        } else {
          transform_tile<kTile, transform_output_grads>(Tile(grad, first + i), output_panel * kPanel,
                                                        in_panel(output_panel, outputs),
                                                        right.at(output_panel) + i * kPanel, right.stride[1]);
        }
      };
    });
    parallel_for(kPoints * left.size[0], threads, [&] {
      return [&](i64 item) {
        const i64 point = item / left.size[0], from = item % left.size[0];
        for (i64 panel = 0; panel < right.size[0]; ++panel) {
          gemm({left.at(from, point), 1, kPanel}, {right.at(panel, point), kPanel},
               {sums.at(panel, point) + from * kPanel * kPanel, kPanel}, in_panel(from, inputs),
               ceil_div(in_panel(panel, outputs), kLanes), count, {first > 0});
        }
      };
    });
  }
  return kOk;
}
