// Pastes a detector's small masks into images, as mmdet does: bilinear, with zeros beyond a mask's edge.
#include <cmath>

#include "runtime.h"

namespace {

// The pixels along one axis that a box covers, with a margin of one.
struct Span {
  float start, size;
  i64 first, end;

  Span(float start, float stop, i64 length)
      : start(start),
        size(stop - start),
        first(std::clamp<float>(std::floor(start) - 1, 0, length)),
        end(std::clamp<float>(std::ceil(stop) + 1, 0, length)) {}

  // Where a pixel's centre lies in a mask of `side` cells that has one more cell of zeros before it and two after.
  float place(i64 pixel, i64 side) const {
    return std::clamp<float>((pixel + 0.5f - start) / size * side + 0.5f, 0, side + 1);
  }
};

}  // namespace

// `masks` is (boxes, height, width), and each box has two finite corners, the second after the first. Sets the pixels
// of the zeroed boolean (boxes, image's height, image's width) `out` that reach the threshold.
EXPORT Status paste_masks(const Tensor& masks, const Tensor& boxes, double threshold, const Tensor& out, i64 threads) {
  if (!all_float32(masks, boxes) || out.type != ElementType::kBool) return kWrongElementType;
  const i64 height = masks.size[1], width = masks.size[2], pitch = width + 3;
  return parallel_for(boxes.size[0], threads, [&] {
    return [&, widened = std::vector<float>(), padded = std::vector<float>(pitch)](i64 item) mutable {
      const float* box = boxes.at(item);
      const Span across(box[0], box[2], out.size[2]), down(box[1], box[3], out.size[1]);
      const i64 count = across.end - across.first;
      widened.assign((height + 3) * count, 0.f);
      for (i64 row = 0; row < height; ++row) {
        std::copy_n(masks.at(item, row), width, padded.begin() + 1);
        for (i64 i = 0; i < count; ++i) {
          const float place = across.place(across.first + i, width), share = place - i64(place);
          widened[(row + 1) * count + i] = (1 - share) * padded[i64(place)] + share * padded[i64(place) + 1];
        }
      }
      for (i64 y = down.first; y < down.end; ++y) {
        const float place = down.place(y, height), share = place - i64(place), least = threshold;
        const float *above = widened.data() + i64(place) * count, *below = above + count;
        bool* to = static_cast<bool*>(out.data) + item * out.stride[0] + y * out.stride[1] + across.first;
        for (i64 i = 0; i < count; ++i) to[i] = (1 - share) * above[i] + share * below[i] >= least;
      }
    };
  });
}
