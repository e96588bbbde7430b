// A stage's output norm, written straight to NCHW: a strip is already held channel by channel.
#include "layers.h"

// x is (tokens, 1, channels) and out is (images, channels, height * width).
EXPORT Status output_norm(const Extent& extent, const Tensor& x, const Norm& norm, const Tensor& out, i64 threads) {
  if (!all_float32(x, norm, out)) return kWrongElementType;
  const i64 channels = channels_of(x);
  return parallel_for(extent.strips(), threads, [&] {
    return [&, data = Buffer(channels * kStep)](i64 item) mutable {
      const Strip strip(extent, 0, item);
      strip.read(x, data);
      strip.prefetch_next(x);
      norm.apply(strip, data, data, channels);
      strip.each_image([&](i64 image, i64 from, i64 to) {
        const i64 place = strip.first + from - image * extent.per_image();
        for (i64 c = 0; c < channels; ++c) {
          std::copy_n(data.floats() + c * kStripTokens + from, to - from, out.at(image, c) + place);
        }
      });
    };
  });
}
