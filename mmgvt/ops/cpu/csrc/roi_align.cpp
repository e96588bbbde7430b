// RoIAlign with average pooling, on a (images, height, width, channels) map.
// Bilinear sampling is separable, so each cell is a weighted sum of a rectangle of pixels, each of which is read once.
#include <cmath>

#include "tokens.h"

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

// The cells of one box.
class Cells {
 public:
  Cells(const Tensor& map, i64 height, i64 width) : map_(map), rows_(height), columns_(width) {}

  // Calls visit(cell, pixel, weight) for each pixel of the map that counts in a cell of the box.
  template <class Visit>
  INLINE void each_pixel(const float* box, i64 samples, Visit visit) {
    weigh(rows_, box[2], box[4], samples, map_.size[1]);
    weigh(columns_, box[1], box[3], samples, map_.size[2]);
    i64 cell = 0;
    for (const Weights& down : rows_) {
      for (const Weights& across : columns_) {
        for (std::size_t i = 0; i < down.values.size(); ++i) {
          float* row = map_.at(i64(box[0]), down.first + i);
          for (std::size_t j = 0; j < across.values.size(); ++j) {
            visit(cell, row + (across.first + j) * map_.stride[2], down.values[i] * across.values[j]);
          }
        }
        ++cell;
      }
    }
  }

 private:
  static void weigh(std::vector<Weights>& cells, float start, float end, i64 samples, i64 length) {
    const float size = (end - start) / cells.size();
    for (std::size_t i = 0; i < cells.size(); ++i) {
      cells[i].set(start + i * size, size, samples > 0 ? samples : i64(std::ceil(size)), length);
    }
  }

  const Tensor& map_;
  std::vector<Weights> rows_, columns_;
};

INLINE void add_scaled(float* __restrict to, const float* from, float factor, i64 count) {
  for (i64 c = 0; c < count; ++c) to[c] += factor * from[c];
}

}  // namespace

// Each row of `boxes` has an image and two corners in the map's pixels, where a pixel's centre is a whole number; the
// second corner is not before the first. A box whose image is negative is left out. `out` is (boxes, height, width,
// channels), or (boxes, channels, height, width) `in_planes`. With no `samples` given, a cell takes about one for each
// pixel along each axis.
EXPORT Status roi_align(const Tensor& x, const Tensor& boxes, i64 samples, i64 in_planes, const Tensor& out,
                        i64 threads) {
  if (!all_float32(x, boxes, out)) return kWrongElementType;
  const i64 channels = x.size[3], height = out.size[1 + in_planes], width = out.size[2 + in_planes];
  const i64 area = height * width;
  return parallel_for(boxes.size[0], threads, [&] {
    return [&, cells = Cells(x, height, width), own = scratch(in_planes * area * channels)](i64 item) mutable {
      if (*boxes.at(item) < 0) return;
      float* sums = in_planes ? own : out.at(item);
      std::fill_n(sums, area * channels, 0.f);
      cells.each_pixel(boxes.at(item), samples, [&](i64 cell, const float* pixel, float weight) {
        add_scaled(sums + cell * channels, pixel, weight, channels);
      });
      if (in_planes) Channels(sums, channels, channels).read({0, area}, out.at(item), area);
    };
  });
}

// Adds the map's gradient to `dx`. Boxes overlap, so a work item is some channels of one image.
EXPORT Status roi_align_backward(const Tensor& grad, const Tensor& boxes, i64 samples, const Tensor& dx, i64 threads) {
  if (!all_float32(grad, boxes, dx)) return kWrongElementType;
  constexpr i64 kChannelsAtOnce = 64;
  const i64 channels = dx.size[3], parts = ceil_div(channels, kChannelsAtOnce);
  return parallel_for(dx.size[0] * parts, threads, [&] {
    return [&, cells = Cells(dx, grad.size[1], grad.size[2])](i64 item) mutable {
      const i64 first = item % parts * kChannelsAtOnce, count = std::min(kChannelsAtOnce, channels - first);
      for (i64 box = 0; box < boxes.size[0]; ++box) {
        if (i64(*boxes.at(box)) != item / parts) continue;
        cells.each_pixel(boxes.at(box), samples, [&](i64 cell, float* pixel, float weight) {
          add_scaled(pixel + first, grad.at(box) + cell * channels + first, weight, count);
        });
      }
    };
  });
}
