// The tokens of all images in a row, in either of two layouts:
//   rows:   (tokens, groups, channels), as torch has a map;
//   strips: (groups, strips, channels, 64), in which blocks hand a map to one another without transposing it.
// Kernels work on local copies that hold a channel's tokens side by side, one in each lane.
#pragma once

#include "runtime.h"

constexpr i64 kStripTokens = 64;

// The size of a map. Mirrored in interface.py.
struct Extent {
  i64 images, height, width;

  i64 per_image() const { return height * width; }
  i64 tokens() const { return images * per_image(); }
  i64 strips() const { return ceil_div(tokens(), kStripTokens); }
  i64 token(i64 image, i64 y, i64 x) const { return (image * height + y) * width + x; }
};

inline bool is_in_strips(const Tensor& t) { return t.size[3] != 0; }
inline i64 groups_of(const Tensor& t) { return t.size[is_in_strips(t) ? 0 : 1]; }
inline i64 channels_of(const Tensor& t) { return t.size[2]; }

// `count` tokens, each `spacing` after the one before.
struct Run {
  i64 first, count, spacing = 1;
};

// Some consecutive channels of one group. In a local copy, channel c begins at c * pitch.
class Channels {
 public:
  Channels(const Tensor& t, i64 group, i64 first, i64 count)
      : in_strips_(is_in_strips(t)),
        data_(in_strips_ ? t.at(group) + first * kStripTokens : t.at(0, group) + first),
        stride_(t.stride[in_strips_ ? 1 : 0]),
        count_(count) {}

  // Rows that lie `stride` floats apart.
  Channels(float* rows, i64 stride, i64 count) : in_strips_(false), data_(rows), stride_(stride), count_(count) {}

  void read(Run run, float* local, i64 pitch) const;
  void write(Run run, const float* local, i64 pitch) const;
  void add(Run run, const float* local, i64 pitch) const;
  void prefetch(Run run) const;

  // As `read`, and zeroes the rest of each channel's last vector. The pitch is whole vectors.
  void read_padded(Run run, Vec* local, i64 pitch) const;

 private:
  template <class Visit>
  void each_piece(Run run, Visit visit) const;
  template <bool kAdds>
  void write_rows(Run run, const float* local, i64 pitch) const;

  bool in_strips_;
  float* data_;
  i64 stride_, count_;
};

// One attention head's channels, out of `heads` in each group. Heads are numbered through all groups.
inline Channels head_of(const Tensor& t, i64 head, i64 heads) {
  const i64 size = channels_of(t) / heads;
  return Channels(t, head / heads, head % heads * size, size);
}
