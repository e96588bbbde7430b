#include "tokens.h"

namespace {

INLINE void copy_runs(float* to, i64 to_pitch, const float* from, i64 from_pitch, i64 rows, i64 count) {
  if (count <= 2 * kLanes) return copy_short_runs(to, to_pitch, from, from_pitch, rows, count);
  for (i64 row = 0; row < rows; ++row, to += to_pitch, from += from_pitch) {
    if (count == kStripTokens) {
      UNROLL for (i64 i = 0; i < kStripTokens; i += kLanes) store(to + i, load(from + i));
      continue;
    }
    for (i64 i = 0; i < count - kLanes; i += kLanes) store(to + i, load(from + i));
    store(to + count - kLanes, load(from + count - kLanes));
  }
}

}  // namespace

// Calls visit(first channel's place, tokens before, count) for each piece of a run that is consecutive in its strip.
template <class Visit>
INLINE void Channels::each_piece(Run run, Visit visit) const {
  for (i64 done = 0; done < run.count;) {
    const std::uint64_t token = run.first + done * run.spacing;
    const i64 place = token % kStripTokens;
    const i64 count = run.spacing == 1 ? std::min(run.count - done, kStripTokens - place) : 1;
    visit(data_ + token / kStripTokens * stride_ + place, done, count);
    done += count;
  }
}

void Channels::read(Run run, float* local, i64 pitch) const {
  const i64 channels = count_, step = run.spacing * stride_;
  if (in_strips_) {
    return each_piece(run, [=](const float* piece, i64 done, i64 count) __attribute__((always_inline)) {
      copy_runs(local + done, pitch, piece, kStripTokens, channels, count);
    });
  }
  const float* rows = data_ + run.first * stride_;
  each_vector(run.count, [=](i64 done, i64 count) __attribute__((always_inline)) {
    read_lanes([=](int lane) { return rows + (done + std::min<i64>(lane, count - 1)) * step; }, channels,
               [=](i64 c, Vec x) __attribute__((always_inline)) { store(local + c * pitch + done, x, count); });
  });
}

void Channels::read_padded(Run run, Vec* local, i64 pitch) const {
  if (run.count % kLanes) {
    for (i64 c = 0; c < count_; ++c) local[(c * pitch + run.count) / kLanes] = Vec{};
  }
  read(run, floats(local), pitch);
}

template <bool kAdds>
INLINE void Channels::write_rows(Run run, const float* local, i64 pitch) const {
  const i64 channels = count_, step = run.spacing * stride_;
  float* rows = data_ + run.first * stride_;
  for (i64 done = 0; done < run.count; done += kLanes) {
    const i64 tokens = std::min<i64>(kLanes, run.count - done);
    each_vector(channels, [=](i64 c, i64 count) __attribute__((always_inline)) {
      Vec block[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) block[i] =
          i < count ? load(local + (c + i) * pitch + done, tokens) : Vec{};
      transpose(block);
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        float* to = rows + (done + lane) * step + c;
        if (lane < tokens) store(to, kAdds ? block[lane] + load(to, count) : block[lane], count);
      }
    });
  }
}

void Channels::write(Run run, const float* local, i64 pitch) const {
  if (!in_strips_) return write_rows<false>(run, local, pitch);
  const i64 channels = count_;
  each_piece(run, [=](float* piece, i64 done, i64 count) __attribute__((always_inline)) {
    copy_runs(piece, kStripTokens, local + done, pitch, channels, count);
  });
}

void Channels::add(Run run, const float* local, i64 pitch) const {
  if (!in_strips_) return write_rows<true>(run, local, pitch);
  const i64 channels = count_;
  each_piece(run, [=](float* piece, i64 done, i64 count) __attribute__((always_inline)) {
    each_vector(count, [=](i64 i, i64 some) __attribute__((always_inline)) {
      for (i64 c = 0; c < channels; ++c) {
        float* to = piece + c * kStripTokens + i;
        store(to, load(to, some) + load(local + c * pitch + done + i, some), some);
      }
    });
  });
}

void Channels::prefetch(Run run) const {
  const i64 channels = count_;
  if (!in_strips_) {
    for (i64 i = 0; i < run.count; ++i) ::prefetch(data_ + (run.first + i * run.spacing) * stride_, channels);
  } else if (run.spacing == 1) {
    each_piece(run, [=](const float* piece, i64, i64 count) __attribute__((always_inline)) {
      const i64 into_the_line = reinterpret_cast<std::uintptr_t>(piece) / sizeof(float) % kFloatsPerLine;
      for (i64 c = 0; c < channels; ++c) ::prefetch(piece + c * kStripTokens - into_the_line, into_the_line + count);
    });
  }
}
