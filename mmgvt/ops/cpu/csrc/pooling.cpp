// Average pooling to a grid, in the bins of adaptive average pooling.
#include "strip.h"

namespace {

// The positions that a cell covers along one axis.
struct Bin {
  i64 first, end;

  Bin(i64 cell, i64 cells, i64 length) : first(cell * length / cells), end(ceil_div((cell + 1) * length, cells)) {}
};

}  // namespace

// From a map of `extent` to rows for a map of `grid`.
EXPORT Status pool(const Extent& extent, const Tensor& x, const Extent& grid, const Tensor& out, i64 threads) {
  if (!all_float32(x, out)) return kWrongElementType;
  const i64 channels = channels_of(x), pitch = round_up(extent.width, kLanes), size = channels * pitch / kLanes;
  const i64 length = round_up(channels, kLanes);
  return parallel_for(groups_of(x) * grid.images * grid.height, threads, [&] {
    return [&, line = Buffer(size), sums = Buffer(size),
            pixels = Buffer(extent.width * length / kLanes)](i64 item) mutable {
      const i64 row = item % grid.height, image = item / grid.height % grid.images,
                group = item / grid.height / grid.images;
      const Bin down(row, grid.height, extent.height);
      sums.clear();
      for (i64 y = down.first; y < down.end; ++y) {
        Channels(x, group, 0, channels).read({extent.token(image, y, 0), extent.width}, line.floats(), pitch);
        Vec *sum = sums, *term = line;
        for (i64 i = 0; i < size; ++i) sum[i] += term[i];
      }
      Channels(pixels.floats(), length, channels).write({0, extent.width}, sums.floats(), pitch);
      for (i64 column = 0; column < grid.width; ++column) {
        const Bin across(column, grid.width, extent.width);
        const float count = (down.end - down.first) * (across.end - across.first);
        each_vector(channels, [&](i64 c, i64 some) {
          Vec sum{};
          for (i64 i = across.first; i < across.end; ++i) sum += pixels[(i * length + c) / kLanes];
          store(out.at(grid.token(image, row, column), group) + c, sum / count, some);
        });
      }
    };
  });
}
