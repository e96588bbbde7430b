// Attention of every query of an image to `keys` keys, which are that image's consecutive tokens of k and v.
#include "attention.h"

namespace {

constexpr i64 kTileQueries = kGemmVectors * kLanes;  // few, so that their scores stay in the L1 cache
constexpr i64 kItemQueries = 256;

// The keys and values of the images `sources`, one after another.
void read_keys(DenseTile& tile, const Attended& maps, i64 head, i64 heads, const std::int32_t* sources, i64 keys) {
  for (i64 done = 0; done < tile.key_count; done += keys) {
    const Run run{*sources++ * keys, keys};
    head_of(maps.k, head, heads).read(run, tile.keys.floats() + done, tile.key_pitch);
    head_of(maps.v, head, heads).read(run, tile.values.floats() + done, tile.key_pitch);
  }
}

// Calls visit(run) for each tile of the tokens from `first` up to `end`, once its softmax is ready.
template <class Visit>
void each_tile(DenseTile& tile, const Channels& q, i64 first, i64 end, Visit visit) {
  for (; first < end; first += tile.pitch) {
    const Run run{first, std::min(tile.pitch, end - first)};
    q.read_padded(run, tile.queries, tile.pitch);
    q.prefetch({first + run.count, std::min(tile.pitch, end - first - run.count)});
    tile.score(run.count);
    tile.softmax();
    visit(run);
  }
}

}  // namespace

// `out` may be `q`. `routes`, if present, is int32: for each image, the images whose keys it sees in place of its own.
EXPORT Status dense_attention(const Extent& extent, const Attended& maps, i64 heads, i64 keys, const Tensor& routes,
                              i64 threads) {
  if (!maps.is_float32() || !routes.absent_or(ElementType::kInt32)) return kWrongElementType;
  const i64 all_heads = groups_of(maps.q) * heads, tokens = extent.per_image(), parts = ceil_div(tokens, kItemQueries);
  const i64 sources = routes.data ? routes.size[1] : 1;
  return parallel_for(extent.images * all_heads * parts, threads, [&] {
    return [&, tile = DenseTile(channels_of(maps.q) / heads, sources * keys, kTileQueries),
            loaded = i64(-1)](i64 item) mutable {
      const std::int32_t image = item / parts / all_heads;
      const i64 head = item / parts % all_heads, first = image * tokens + item % parts * kItemQueries;
      if (std::exchange(loaded, item / parts) != item / parts) {
        read_keys(tile, maps, head, heads, routes.data ? routes.ints() + image * sources : &image, keys);
      }
      const i64 end = std::min(first + kItemQueries, (image + 1) * tokens);
      each_tile(tile, head_of(maps.q, head, heads), first, end, [&](Run run) {
        tile.mix();
        head_of(maps.out, head, heads).write(run, tile.mixed.floats(), tile.pitch);
      });
    };
  });
}

// Each of `shares` shares of an image's queries has its own gradients of k and v: all images' keys, share after share.
EXPORT Status dense_attention_backward(const Extent& extent, const Attended& maps, const Attended& grads, i64 heads,
                                       i64 keys, i64 shares, i64 threads) {
  if (!all_float32(maps, grads)) return kWrongElementType;
  const i64 all_heads = groups_of(maps.q) * heads, tokens = extent.per_image();
  return parallel_for(extent.images * all_heads * shares, threads, [&] {
    return [&, tile = DenseGradientTile(channels_of(maps.q) / heads, keys, 2 * kTileQueries)](i64 item) mutable {
      const std::int32_t image = item / shares / all_heads;
      const i64 head = item / shares % all_heads, share = item % shares;
      const auto start = [&](i64 index) { return image * tokens + tokens * index / shares; };
      read_keys(tile, maps, head, heads, &image, keys);
      each_tile(tile, head_of(maps.q, head, heads), start(share), start(share + 1), [&](Run run) {
        head_of(grads.out, head, heads).read_padded(run, tile.mixed, tile.pitch);
        tile.backward();
        head_of(grads.q, head, heads).write(run, tile.mixed.floats(), tile.pitch);
      });
      tile.flush();
      const Run own{(share * extent.images + image) * keys, keys};
      head_of(grads.k, head, heads).write(own, tile.keys.floats(), tile.key_pitch);
      head_of(grads.v, head, heads).write(own, tile.values.floats(), tile.key_pitch);
    };
  });
}
