// A depthwise convolution of stride 1 that keeps the map's size, for inference. A band of a padded channel is treated
// as one long row, in which each tap is a fixed offset.
#include "layers.h"

namespace {

constexpr i64 kChannelsAtOnce = 4, kBandValues = 2048, kVectorsAtOnce = 8;

void convolve(const float* in, const float* weight, float bias, i64 side, i64 pitch, Vec* out, i64 values) {
  for (i64 i = 0; i < values; i += kVectorsAtOnce * kLanes) {
    Vec sum[kVectorsAtOnce];
    UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) sum[v] = splat(bias);
    for (i64 y = 0; y < side; ++y) {
      for (i64 x = 0; x < side; ++x) {
        const float tap = weight[y * side + x], *from = in + i + y * pitch + x;
        UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) sum[v] += load(from + v * kLanes) * tap;
      }
    }
    UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) out[i / kLanes + v] = sum[v];
  }
}

}  // namespace

// out = convolution(gate * x). The weight is (groups * channels, side, side), and the gate may be absent.
EXPORT Status depthwise(const Extent& extent, const Tensor& x, const Tensor& gate, const Linear& layer,
                        const Tensor& out, i64 threads) {
  if (!all_float32(x, gate, layer, out)) return kWrongElementType;
  const i64 side = layer.weight.size[1], half = side / 2, pitch = extent.width + half, channels = channels_of(x);
  const i64 rows = std::min(extent.height, std::max(kBandValues / pitch, 2 * side));
  const i64 at_once = is_in_strips(x) ? kChannelsAtOnce : kFloatsPerLine;
  const i64 bands = ceil_div(extent.height, rows), chunks = ceil_div(channels, at_once);
  const i64 size = round_up((rows + side) * pitch + side, kLanes) + kVectorsAtOnce * kLanes;  // of one channel
  return parallel_for(groups_of(x) * extent.images * bands * chunks, threads, [&] {
    return [&, in = Buffer(at_once * size / kLanes), result = Buffer(at_once * size / kLanes),
            taps = std::vector<float>(side * side)](i64 item) mutable {
      const i64 first = item % chunks * at_once, count = std::min(at_once, channels - first);
      const i64 top = item / chunks % bands * rows, end = std::min(top + rows, extent.height);
      const i64 image = item / chunks / bands % extent.images, group = item / chunks / bands / extent.images;
      const Channels source(x, group, first, count), target(out, group, first, count);
      if (top < half || end + half > extent.height) in.clear();
      for (i64 y = std::max<i64>(0, top - half); y < std::min(extent.height, end + half); ++y) {
        source.read({extent.token(image, y, 0), extent.width}, in.floats() + (y - top + half) * pitch + half, size);
      }
      for (i64 c = 0; c < count; ++c) {
        const i64 channel = group * channels + first + c;
        const float factor = gate.data ? gate.at(image, group)[first + c] : 1.f;
        for (i64 tap = 0; tap < side * side; ++tap) taps[tap] = layer.weight.at(channel)[tap] * factor;
        convolve(in.floats() + c * size, taps.data(), layer.bias.data ? *layer.bias.at(channel) : 0.f, side, pitch,
                 result + c * size / kLanes, (end - top) * pitch);
      }
      for (i64 y = top; y < end; ++y) {
        target.write({extent.token(image, y, 0), extent.width}, result.floats() + (y - top) * pitch, size);
      }
    };
  });
}
