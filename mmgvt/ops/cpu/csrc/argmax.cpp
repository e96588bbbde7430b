#include "runtime.h"

// Sets each pixel's int32 label to the first of its largest (classes, pixels) logits. As in torch, NaN is the largest.
EXPORT Status argmax(const Tensor& logits, const Tensor& labels, i64 threads) {
  if (!all_float32(logits) || labels.type != ElementType::kInt32) return kWrongElementType;
  constexpr i64 kPixelsAtOnce = 4096;
  return parallel_for(ceil_div(logits.size[1], kPixelsAtOnce), threads, [&] {
    return [&](i64 item) {
      const i64 first = item * kPixelsAtOnce, count = std::min(kPixelsAtOnce, logits.size[1] - first);
      Vec best[kPixelsAtOnce / kLanes];
      Ints found[kPixelsAtOnce / kLanes] = {};
      for (Vec& each : best) each = splat(kMinusInfinity);
      for (int label = 0; label < logits.size[0]; ++label) {
        const float* row = logits.at(label) + first;
        each_vector(count, [&](i64 i, i64 some) __attribute__((always_inline)) {
          const Vec x = load(row + i, some), so_far = best[i / kLanes];
          const Ints wins = (so_far == so_far) & ~(x <= so_far);
          best[i / kLanes] = wins ? x : so_far;
          found[i / kLanes] = wins ? Ints{} + label : found[i / kLanes];
        });
      }
      std::memcpy(labels.ints() + first, found, count * sizeof(std::int32_t));
    };
  });
}
