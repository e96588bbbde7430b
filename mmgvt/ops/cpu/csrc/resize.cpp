// Bilinear resizing, as torch's `interpolate` does it for a given size, and what a segmentor does with resized maps.
#include "gemm.h"
#include "runtime.h"

namespace {

// The two source pixels along one axis that a resized pixel lies between.
struct Between {
  i64 low, high;
  float low_weight, high_weight;
};

std::vector<Between> sources_of(i64 from, i64 to, bool aligns_corners) {
  const float scale = aligns_corners ? float(from - 1) / std::max<i64>(1, to - 1) : float(from) / to;
  std::vector<Between> sources(to);
  for (i64 i = 0; i < to; ++i) {
    const float place = aligns_corners ? scale * i : std::max(0.f, scale * (i + 0.5f) - 0.5f);
    const i64 low = std::min<i64>(place, from - 1);
    sources[i] = {low, std::min(low + 1, from - 1), 1 - (place - low), place - low};
  }
  return sources;
}

// With a pixel of padding on each side, which weighs nothing.
std::vector<Between> padded_sources_of(i64 from, i64 to, bool aligns_corners) {
  std::vector<Between> sources = sources_of(from, to, aligns_corners);
  sources.insert(sources.begin(), {sources.front().low, sources.front().low, 0, 0});
  sources.push_back({sources.back().high, sources.back().high, 0, 0});
  return sources;
}

// Some rows of one of several maps. A map is cut into bands only if there are too few maps for the threads.
struct Band {
  i64 map, first, end;

  Band(i64 item, i64 bands, i64 height)
      : map(item / bands), first(height * (item % bands) / bands), end(height * (item % bands + 1) / bands) {}

  static i64 count(i64 maps, i64 height, i64 threads) { return std::min(height, ceil_div(2 * threads, maps)); }
};

}  // namespace

// From (planes, height, width) to another height and width.
EXPORT Status resize_planes(const Tensor& x, i64 aligns_corners, const Tensor& out, i64 threads) {
  if (!all_float32(x, out)) return kWrongElementType;
  const i64 height = out.size[1], width = out.size[2], bands = Band::count(out.size[0], height, threads);
  return parallel_for(out.size[0] * bands, threads, [&] {
    return [&, rows = sources_of(x.size[1], height, aligns_corners),
            columns = sources_of(x.size[2], width, aligns_corners), lines = scratch(2 * width)](i64 item) {
      const Band band(item, bands, height);
      i64 held[2] = {-1, -1};  // an even and an odd row of `x`
      const auto widened = [&](i64 row) {
        float* line = lines + row % 2 * width;
        if (std::exchange(held[row % 2], row) == row) return line;
        const float* from = x.at(band.map, row);
        for (i64 i = 0; i < width; ++i) {
          line[i] = columns[i].low_weight * from[columns[i].low] + columns[i].high_weight * from[columns[i].high];
        }
        return line;
      };
      for (i64 y = band.first; y < band.end; ++y) {
        const Between row = rows[y];
        const float *above = widened(row.low), *below = widened(row.high);
        float* to = out.at(band.map, y);
        for (i64 i = 0; i < width; ++i) to[i] = row.low_weight * above[i] + row.high_weight * below[i];
      }
    };
  });
}

// out += resize(x), on contiguous (images, height, width, channels) maps.
EXPORT Status add_resized(const Tensor& x, i64 aligns_corners, const Tensor& out, i64 threads) {
  if (!all_float32(x, out)) return kWrongElementType;
  const i64 height = out.size[1], channels = out.size[3];
  return parallel_for(out.size[0] * height, threads, [&] {
    return [&, rows = sources_of(x.size[1], height, aligns_corners),
            columns = sources_of(x.size[2], out.size[2], aligns_corners)](i64 item) {
      const Between row = rows[item % height];
      const float *above = x.at(item / height, row.low), *below = x.at(item / height, row.high);
      float* to = out.at(item / height, item % height);
      for (const Between column : columns) {
        const i64 left = column.low * channels, right = column.high * channels;
        for (i64 c = 0; c < channels; ++c) {
          to[c] += row.low_weight * (column.low_weight * above[left + c] + column.high_weight * above[right + c]) +
                   row.high_weight * (column.low_weight * below[left + c] + column.high_weight * below[right + c]);
        }
        to += channels;
      }
    };
  });
}

// out += convolution(resize(x)), 3x3 and padded by 1, and then ReLU if it `rectifies`. The maps are contiguous (images,
// height, width, channels), `x` is no higher than `out`, and the filters are (panels, 9, inputs, 64).
// Resizing commutes with each tap's matrix product, so the products are taken of the few pixels of `x`.
EXPORT Status add_resized_convolution(const Tensor& x, const Tensor& filters, i64 aligns_corners, i64 rectifies,
                                      const Tensor& out, i64 threads) {
  if (!all_float32(x, filters, out)) return kWrongElementType;
  constexpr i64 kSide = 3, kTaps = kSide * kSide, kTapRow = kSide * kPanel, kPixelsAtOnce = 128;
  const i64 inputs = x.size[3], outputs = out.size[3], panels = filters.size[0], width = x.size[2];
  const i64 bands = Band::count(out.size[0] * panels, out.size[1], threads);
  // The products of the latest rows of `x` are kept in a ring. An output row needs at most kSide + 2 of them.
  const i64 at_once = ceil_div(kPixelsAtOnce, width), ring = round_up(at_once + kSide + 1, at_once);
  const i64 row_size = width * kTaps * kPanel;
  return parallel_for(out.size[0] * panels * bands, threads, [&] {
    float* line = scratch(width * kTapRow + std::min(ring, x.size[1]) * row_size);
    return [&, rows = padded_sources_of(x.size[1], out.size[1], aligns_corners),
            columns = padded_sources_of(width, out.size[2], aligns_corners), line,
            products = line + width * kTapRow](i64 item) {
      const Band band(item, bands, out.size[1]);
      const i64 image = band.map / panels, panel = band.map % panels, some = std::min(kPanel, outputs - panel * kPanel);
      const i64 first = rows[band.first].low, end = rows[band.end + 1].high + 1;
      const auto products_of = [&](i64 row) { return products + (row - first) % ring * row_size; };
      for (i64 y = band.first, next = first; y < band.end; ++y) {
        for (; next <= rows[y + 2].high; next += at_once) {
          for (i64 tap = 0; tap < kTaps; ++tap) {
            read_ahead(filters.at(panel, (tap + 1) % kTaps), inputs * kPanel, true);
            gemm({x.at(image, next), inputs, 1}, {filters.at(panel, tap), kPanel},
                 {products_of(next) + tap * kPanel, kTaps * kPanel}, std::min(at_once, end - next) * width,
                 ceil_div(some, kLanes), inputs);
          }
        }
        // Down the taps' rows into `line`, and then across their columns.
        const float *above[kSide], *below[kSide];
        const Between down[kSide] = {rows[y], rows[y + 1], rows[y + 2]};
        for (i64 i = 0; i < kSide; ++i) {
          above[i] = products_of(down[i].low) + i * kTapRow;
          below[i] = products_of(down[i].high) + i * kTapRow;
        }
        for (i64 column = 0; column < width * kSide; ++column) {
          for (i64 c = 0; c < some; c += kLanes) {
            const i64 at = column / kSide * kTaps * kPanel + column % kSide * kPanel + c;
            Vec sum{};
            UNROLL for (i64 i = 0; i < kSide; ++i) sum +=
                down[i].low_weight * load(above[i] + at) + down[i].high_weight * load(below[i] + at);
            store(line + column * kPanel + c, sum);
          }
        }
        const Vec floor = rectifies ? Vec{} : splat(kMinusInfinity);
        for (i64 column = 0; column < out.size[2]; ++column) {
          float* to = out.at(image, y) + column * outputs + panel * kPanel;
          const Between across[kSide] = {columns[column], columns[column + 1], columns[column + 2]};
          prefetch(to + 8 * outputs, some);
          each_vector(some, [&](i64 c, i64 count) __attribute__((always_inline)) {
            Vec sum = load(to + c, count);
            UNROLL for (i64 i = 0; i < kSide; ++i) {
              const float* tap = line + i * kPanel + c;
              sum += across[i].low_weight * load(tap + across[i].low * kTapRow) +
                     across[i].high_weight * load(tap + across[i].high * kTapRow);
            }
            store(to + c, vmax(floor, sum), count);
          });
        }
      }
    };
  });
}
