// Neighbourhood attention, with a query of one row in each lane. The keys at one offset from them are then one vector
// too, so each query meets its own keys and no others.
//
// At a border the window slides inward. To get that from plain offsets, a row is extended by the columns that lie one
// window further in: with a window of 7, places -3, -2 and -1 hold columns 4, 5 and 6.
#pragma once

#include "attention.h"

// `table` is (groups * heads, 2 * kernel - 1, 2 * kernel - 1), by key minus query, or absent. Mirrored in interface.py.
struct Neighborhoods {
  Tensor table;
  i64 kernel, dilation;

  bool is_float32() const { return table.is_float32(); }
};

// One axis of one dilation class, in which the dilation is 1.
struct Line {
  i64 length, window, before;

  Line(i64 length, i64 kernel)
      : length(length), window(std::min(kernel, length)), before(length < kernel ? 0 : kernel / 2) {}

  i64 first_key(i64 query) const { return std::clamp<i64>(query - before, 0, length - window); }
  i64 column(i64 place) const { return place < 0 ? place + window : place < length ? place : place - window; }
};

// One thread's state. It walks down a column of the map that is one vector wide, and keeps the rows of keys in a ring.
class Walk {
 public:
  Walk(const Extent& extent, const Attended& maps, i64 heads, const Neighborhoods& settings);

  // Calls visit() once it has been aimed at each column of each dilation class.
  template <class Visit>
  void each_column(i64 image, i64 head, Visit visit) {
    head_ = head;
    group_ = head / heads_;
    first_channel_ = head % heads_ * d_;
    for (i64 top = 0; top < std::min(dilation_, extent_.height); ++top) {
      for (i64 left = 0; left < std::min(dilation_, extent_.width); ++left) {
        origin_ = extent_.token(image, top, left);
        down_ = Line(ceil_div(extent_.height - top, dilation_), kernel_);
        across_ = Line(ceil_div(extent_.width - left, dilation_), kernel_);
        for (x_ = 0; x_ < across_.length; x_ += kLanes) {
          begin_column();
          visit();
        }
      }
    }
  }

  i64 rows() const { return down_.length; }
  void forward(i64 y);

 protected:
  Channels own(const Tensor& map) const { return Channels(map, group_, first_channel_, d_); }
  i64 key_count() const { return down_.window * across_.window; }
  Run queries(i64 y) const { return run(y, x_, std::min<i64>(kLanes, across_.length - x_)); }
  Run run(i64 y, i64 x, i64 count) const { return {origin_ + (y * extent_.width + x) * dilation_, count, dilation_}; }

  // Calls visit(run, its first place in an extended row) for the keys of this column in row y.
  template <class Visit>
  void each_run(i64 y, Visit visit) const {
    const i64 first = x_ - across_.before, end = first + queries(y).count + across_.window - 1;
    const i64 cuts[] = {first, std::clamp<i64>(0, first, end), std::clamp(across_.length, first, end), end};
    for (int i = 0; i < 3; ++i) {
      if (cuts[i] < cuts[i + 1]) visit(run(y, across_.column(cuts[i]), cuts[i + 1] - cuts[i]), cuts[i] - first);
    }
  }

  // Calls visit(entry of the table, place in `bias_`) for each row of the table, offset and lane.
  template <class Visit>
  void each_bias(Visit visit) const {
    const i64 side = 2 * kernel_ - 1, window = across_.window;
    for (i64 offset = 0; offset < window; ++offset) {
      for (i64 lane = 0, x = x_; lane < queries(0).count; ++lane, ++x) {
        const i64 entry = across_.column(x - across_.before + offset) - x + kernel_ - 1;
        for (i64 row = 0; row < side; ++row) visit(row * side + entry, (row * window + offset) * kLanes + lane);
      }
    }
  }

  i64 first_bias(i64 y) const { return (down_.first_key(y) - y + kernel_ - 1) * across_.window; }

  // Reads row y's queries, and sets their weights. Returns what those must be multiplied by.
  Vec softmax(i64 y, Vec* query, Vec* weights);

  // sums[key] = start[key], or 0, + the dot product of `lanes` with that key of `ring`.
  void dots(Buffer& ring, i64 y, const Vec* lanes, const Vec* start, Vec* sums) const;

  // out = factor * the sum over the keys of weights[key] * that key of `ring`.
  void mix(Buffer& ring, i64 y, const Vec* weights, Vec factor, Vec* out) const;

  const Extent& extent_;
  const Attended& maps_;
  const Tensor& table_;
  const i64 heads_, kernel_, dilation_, d_, pitch_;  // the last is that of a channel in an extended row
  const float scale_;
  Line down_, across_;
  i64 head_ = 0, group_ = 0, first_channel_ = 0, origin_ = 0, x_ = 0, next_row_ = 0;
  Buffer keys_, values_, bias_, lanes_, weights_;

 private:
  void begin_column();
};
