// Swin's attention. Windows are read from where their tokens lie, so the map is neither padded nor rolled.
#include "attention.h"

// `table` is (groups * heads, 2 * side - 1, 2 * side - 1), by query minus key. `padding` is (groups, 3, width): the q,
// k and v of a token beyond the map, or absent for zeros. Their gradients have one more axis in front, for the images.
// Mirrored in interface.py.
struct Windows {
  Tensor table, padding;
  i64 side, shift;

  bool is_float32() const { return all_float32(table, padding); }
};

namespace {

constexpr float kMaskPenalty = 100;  // for two tokens that only the roll brought together, as in Swin

// One axis of the padded and rolled map.
struct Axis {
  i64 length, side, padded, shift;

  Axis(i64 length, const Windows& windows)
      : length(length), side(windows.side), padded(round_up(length, side)), shift(padded > side ? windows.shift : 0) {}

  i64 windows() const { return padded / side; }
  i64 position(i64 window, i64 place) const { return (window * side + place + shift) % padded; }
  i64 unwrapped(i64 window) const { return window + 1 < windows() ? side : side - shift; }  // of its places
  bool is_padded(i64 window) const { return padded > length && (window + 1) * side + shift > length; }
};

class Window {
 public:
  Window(const Extent& extent, const Windows& windows, i64 heads)
      : down(extent.height, windows),
        across(extent.width, windows),
        extent_(extent),
        windows_(windows),
        heads_(heads),
        side_(windows.side),
        pitch_(round_up(tokens(), kLanes)),
        bias_(tokens() * pitch_ / kLanes),
        regions_(pitch_ / kLanes) {}

  i64 tokens() const { return side_ * side_; }

  // Calls visit(entry of the table, place among a tile's scores) for each pair of a key and a query.
  template <class Visit>
  void each_pair(Visit visit) const {
    const i64 span = 2 * side_ - 1;
    for (i64 key = 0; key < tokens(); ++key) {
      const i64 corner = (side_ - 1 - key / side_) * span + side_ - 1 - key % side_;
      for (i64 y = 0; y < side_; ++y) {
        for (i64 x = 0; x < side_; ++x) visit(corner + y * span + x, key * pitch_ + y * side_ + x);
      }
    }
  }

  void move_to(i64 head, i64 image, i64 row, i64 column) {
    if (std::exchange(head_, head) != head) {
      const float* table = windows_.table.at(head);
      float* bias = bias_.floats();
      each_pair([=](i64 entry, i64 place) { bias[place] = table[entry]; });
    }
    image_ = image;
    row_ = row;
    column_ = column;
  }

  // Calls visit(run, its first place in the window) for the window's tokens that lie in the map.
  template <class Visit>
  void each_run(Visit visit) const {
    const i64 left = across.position(column_, 0), unwrapped = across.unwrapped(column_);
    const i64 before = std::min(unwrapped, across.length - left), after = side_ - unwrapped;
    for (i64 y = 0; y < side_; ++y) {
      const i64 position = down.position(row_, y), token = extent_.token(image_, position, 0);
      if (position < down.length && before > 0) visit(Run{token + left, before}, y * side_);
      if (position < down.length && after > 0) visit(Run{token, after}, y * side_ + unwrapped);
    }
  }

  bool is_padded() const { return down.is_padded(row_) || across.is_padded(column_); }

  // This head's part of k (1) or v (2) in a group's `padding`.
  template <class Float>
  Float* part(Float* padding, i64 which, i64 d) const {
    return padding + (which * heads_ + head_ % heads_) * d;
  }

  // The padding reads as the `which` of `windows.padding`, and for 0 as zeros.
  void read(const Tensor& map, Buffer& to, i64 pitch, i64 which = 0) const {
    const i64 d = channels_of(map) / heads_;
    const bool has_values = which && windows_.padding.data;
    for (i64 c = 0; c < d && is_padded(); ++c) {
      const float value = has_values ? part(windows_.padding.at(head_ / heads_), which, d)[c] : 0.f;
      std::fill_n(to.floats() + c * pitch, tokens(), value);
    }
    const Channels channels = head_of(map, head_, heads_);
    each_run([&](Run run, i64 place) {
      channels.read(run, to.floats() + place, pitch);
      if (column_ % 2) channels.prefetch({run.first + 2 * side_, 1});
    });
  }

  void write(const Tensor& map, Buffer& from, i64 pitch) const {
    const Channels channels = head_of(map, head_, heads_);
    each_run([&](Run run, i64 place) { channels.write(run, from.floats() + place, pitch); });
  }

  void softmax(DenseTile& tile, const Attended& maps) {
    read(maps.q, tile.queries, tile.pitch);
    read(maps.k, tile.keys, tile.key_pitch, 1);
    read(maps.v, tile.values, tile.key_pitch, 2);
    tile.score(tokens());
    Vec* scores = tile.scores;
    const Vec* bias = bias_;
    for (i64 i = 0, size = tokens() * pitch_ / kLanes; i < size; ++i) scores[i] += bias[i];
    if (std::min(down.unwrapped(row_), across.unwrapped(column_)) < side_) keep_regions_apart(scores);
    tile.softmax();
  }

  const Axis down, across;

 private:
  void keep_regions_apart(Vec* scores) {
    float* regions = regions_.floats();
    for (i64 i = 0; i < tokens(); ++i) {
      regions[i] = 2 * (i / side_ >= down.unwrapped(row_)) + (i % side_ >= across.unwrapped(column_));
    }
    for (i64 key = 0, step = pitch_ / kLanes; key < tokens(); ++key) {
      for (i64 v = 0; v < step; ++v)
        scores[key * step + v] -= regions_[v] == regions[key] ? Vec{} : splat(kMaskPenalty);
    }
  }

  const Extent& extent_;
  const Windows& windows_;
  const i64 heads_, side_, pitch_;
  Buffer bias_, regions_;
  i64 head_ = -1, image_ = 0, row_ = 0, column_ = 0;
};

// Adds to each channel's `sums` what the window's padding holds of `grads`, which it spoils.
void add_padding(const Window& window, Buffer& grads, const DenseTile& tile, float* sums) {
  for (i64 c = 0; c < tile.d; ++c) {
    float* channel = grads.floats() + c * tile.key_pitch;
    window.each_run([=](Run run, i64 place) { std::fill_n(channel + place, run.count, 0.f); });
    for (i64 key = 0; key < tile.key_count; ++key) sums[c] += channel[key];
  }
}

}  // namespace

// `out` may be `q`.
EXPORT Status window_attention(const Extent& extent, const Attended& maps, i64 heads, const Windows& windows,
                               i64 threads) {
  if (!all_float32(maps, windows)) return kWrongElementType;
  const i64 rows = Axis(extent.height, windows).windows(), tokens = windows.side * windows.side;
  return parallel_for(groups_of(maps.q) * heads * extent.images * rows, threads, [&] {
    return [&, window = Window(extent, windows, heads),
            tile = DenseTile(channels_of(maps.q) / heads, tokens, tokens)](i64 item) mutable {
      for (i64 column = 0; column < window.across.windows(); ++column) {
        window.move_to(item / rows / extent.images, item / rows % extent.images, item % rows, column);
        window.softmax(tile, maps);
        tile.mix();
        window.write(maps.out, tile.mixed, tile.pitch);
      }
    };
  });
}

// The tensors of `dwindows` must start at zero.
EXPORT Status window_attention_backward(const Extent& extent, const Attended& maps, const Attended& grads, i64 heads,
                                        const Windows& windows, const Windows& dwindows, i64 threads) {
  if (!all_float32(maps, grads, windows, dwindows)) return kWrongElementType;
  const i64 tokens = windows.side * windows.side, size = tokens * ceil_div(tokens, kLanes);
  return parallel_for(groups_of(maps.q) * heads * extent.images, threads, [&] {
    return [&, window = Window(extent, windows, heads), dbias = Buffer(size),
            tile = DenseGradientTile(channels_of(maps.q) / heads, tokens, tokens)](i64 item) mutable {
      const i64 head = item / extent.images, image = item % extent.images, columns = window.across.windows();
      for (i64 index = 0; index < window.down.windows() * columns; ++index) {
        window.move_to(head, image, index / columns, index % columns);
        window.softmax(tile, maps);
        tile.mixed.clear();
        window.read(grads.out, tile.mixed, tile.pitch);
        tile.backward();
        tile.flush();
        for (i64 i = 0; i < size; ++i) dbias[i] += tile.dscores[i];
        window.write(grads.q, tile.mixed, tile.pitch);
        window.write(grads.k, tile.keys, tile.key_pitch);
        window.write(grads.v, tile.values, tile.key_pitch);
        if (window.is_padded() && dwindows.padding.data) {
          add_padding(window, tile.keys, tile, window.part(dwindows.padding.at(image, head / heads), 1, tile.d));
          add_padding(window, tile.values, tile, window.part(dwindows.padding.at(image, head / heads), 2, tile.d));
        }
      }
      float* dtable = dwindows.table.at(image, head);
      window.each_pair([&](i64 entry, i64 place) { dtable[entry] += dbias.floats()[place]; });
      dbias.clear();
    };
  });
}
