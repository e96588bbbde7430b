// What the kernels share with Python: tensor views and torch's thread pool.
#pragma once

#include <atomic>
#include <vector>

#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// A float32 tensor whose last axis is contiguous. An absent tensor has null data. Mirrored in library.py.
struct Tensor {
  float* data;
  i64 size[6];
  i64 stride[6];
};

// Zeroed vectors on the heap.
class Buffer {
 public:
  explicit Buffer(i64 count) : cells_(count) {}
  operator Vec*() { return reinterpret_cast<Vec*>(cells_.data()); }
  float* floats() { return reinterpret_cast<float*>(cells_.data()); }
  void clear() { std::fill(cells_.begin(), cells_.end(), Cell{}); }

 private:
  struct alignas(sizeof(Vec)) Cell { float lanes[kLanes]; };
  std::vector<Cell> cells_;
};

// Runs body(context) once on each of `threads` threads.
void run_threads(void (*body)(void*), void* context, int threads);

// Calls worker(item) for each item below `count`; each thread makes its own worker. Items write disjoint
// memory, so no result depends on the number of threads. Returns 1 if memory ran out, else 0.
template <class MakeWorker>
int parallel_for(i64 count, int threads, MakeWorker make_worker) {
  std::atomic<i64> next{0};
  std::atomic<int> status{0};
  auto body = [&] {
    try {
      auto worker = make_worker();
      for (;;) {  // runs of consecutive items, shorter towards the end
        const i64 run = std::max<i64>(1, (count - next) / (3 * threads)), first = next.fetch_add(run);
        if (first >= count) break;
        for (i64 item = first; item < std::min(count, first + run); ++item) worker(item);
      }
    } catch (const std::exception&) {
      status = 1;
    }
  };
  run_threads([](void* f) { (*static_cast<decltype(body)*>(f))(); }, &body, threads);
  return status;
}
