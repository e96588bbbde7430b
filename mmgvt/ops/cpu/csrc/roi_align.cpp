// RoIAlign with average pooling, for prediction, on a (images, height, width, channels) map.
// Bilinear sampling is separable, so each cell is a weighted sum of a rectangle of pixels, each of which is read once.
#include <cmath>

#include "runtime.h"

namespace {

// What each pixel along one axis weighs in one cell.
struct Weights {
  i64 first = 0;
  std::vector<float> values;

  void set(float start, float size, i64 samples, i64 length) {
    values.clear();
    for (i64 i = 0; i < samples; ++i) {
      const float place = start + (i + 0.5f) * size / samples;
      if (!(place >= -1 && place <= length)) continue;
      const float inside = std::clamp<float>(place, 0, length - 1);
      const i64 low = inside, high = std::min(low + 1, length - 1);
      if (values.empty()) first = low;
      values.resize(high - first + 1);
      values[low - first] += (1 - (inside - low)) / samples;
      values[high - first] += (inside - low) / samples;
    }
  }
};

}  // namespace

// Each row of `boxes` has an image and two corners in the map's pixels, where a pixel's centre is a whole number; the
// second corner is not before the first. `out` is (boxes, height, width, channels). With no `samples` given, a cell
// takes about one for each pixel along each axis.
EXPORT Status roi_align(const Tensor& x, const Tensor& boxes, i64 samples, const Tensor& out, i64 threads) {
  if (!all_float32(x, boxes, out)) return kWrongElementType;
  const i64 channels = x.size[3];
  return parallel_for(boxes.size[0], threads, [&] {
    return
        [&, rows = std::vector<Weights>(out.size[1]), columns = std::vector<Weights>(out.size[2])](i64 item) mutable {
          const float* box = boxes.at(item);
          const auto weigh = [&](std::vector<Weights>& cells, float start, float end, i64 length) {
            const float size = (end - start) / cells.size();
            for (std::size_t i = 0; i < cells.size(); ++i) {
              cells[i].set(start + i * size, size, samples > 0 ? samples : i64(std::ceil(size)), length);
            }
          };
          weigh(rows, box[2], box[4], x.size[1]);
          weigh(columns, box[1], box[3], x.size[2]);
          for (i64 cell = 0; cell < out.size[1] * out.size[2]; ++cell) {
            const Weights &down = rows[cell / out.size[2]], &across = columns[cell % out.size[2]];
            float* __restrict sum = out.at(item) + cell * channels;
            std::fill_n(sum, channels, 0.f);
            for (std::size_t i = 0; i < down.values.size(); ++i) {
              for (std::size_t j = 0; j < across.values.size(); ++j) {
                const float* pixel = x.at(i64(box[0]), down.first + i) + (across.first + j) * x.stride[2];
                const float weight = down.values[i] * across.values[j];
                for (i64 c = 0; c < channels; ++c) sum[c] += weight * pixel[c];
              }
            }
          }
        };
  });
}
