// What the kernels share with Python: tensor views and torch's thread pool.
#pragma once

#include <atomic>
#include <vector>

#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Raise this with every change to an exported function or to a struct that one takes, here and in interface.py.
constexpr int kInterfaceVersion = 5;

enum Status : int { kOk = 0, kOutOfMemory = 1, kWrongElementType = 2 };

enum class ElementType : i64 { kFloat32 = 0, kInt32 = 1, kBool = 2 };

constexpr int kMaxAxes = 5;

// A view of a torch tensor whose last axis is contiguous. An absent tensor has null data. Mirrored in interface.py.
struct Tensor {
  void* data;
  ElementType type;
  i64 size[kMaxAxes];
  i64 stride[kMaxAxes];

  float* floats() const { return static_cast<float*>(data); }
  float* at(i64 i, i64 j = 0) const { return floats() + i * stride[0] + j * stride[1]; }
  std::int32_t* ints() const { return static_cast<std::int32_t*>(data); }
  bool absent_or(ElementType wanted) const { return !data || type == wanted; }
  bool is_float32() const { return absent_or(ElementType::kFloat32); }
};

// Of tensors, and of structs that hold some.
template <class... Parts>
bool all_float32(const Parts&... parts) {
  return (parts.is_float32() && ...);
}

// Python pads the rows of a weight's gradient to a multiple of this, the widest vector of any build.
constexpr i64 kRowAlignment = 16;

// Zeroed vectors on the heap.
class Buffer {
 public:
  explicit Buffer(i64 count) : cells_(count) {}
  operator Vec*() { return reinterpret_cast<Vec*>(cells_.data()); }
  float* floats() { return reinterpret_cast<float*>(cells_.data()); }
  void clear() { std::fill(cells_.begin(), cells_.end(), Cell{}); }

 private:
  struct alignas(sizeof(Vec)) Cell {
    float lanes[kLanes];
  };
  std::vector<Cell> cells_;
};

// Returns this thread's uninitialised scratch memory, which is valid until its next call. The thread keeps it, since
// the system would have to clear fresh memory each time.
float* scratch(i64 count);

// A softmax's tail is full of denormal numbers, which some processors take a hundred cycles over.
class FlushDenormals {
#if defined(__AVX2__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Runs body(context) once on each of `threads` threads.
void run_threads(void (*body)(void*), void* context, int threads);

// Calls worker(item) for each item below `count`; each thread makes its own worker. Items write disjoint
// memory, so no result depends on the number of threads.
template <class MakeWorker>
Status parallel_for(i64 count, int threads, MakeWorker make_worker) {
  constexpr i64 kRunsPerThread = 3;
  std::atomic<i64> next{0};
  std::atomic<Status> status{kOk};
  auto body = [&] {
    [[maybe_unused]] const FlushDenormals flush{};
    try {
      auto worker = make_worker();
      for (;;) {  // runs of consecutive items, shorter towards the end
        const i64 run = std::max<i64>(1, (count - next) / (kRunsPerThread * threads));
        const i64 first = next.fetch_add(run);
        if (first >= count) break;
        for (i64 item = first; item < std::min(count, first + run); ++item) worker(item);
      }
    } catch (const std::exception&) {
      status = kOutOfMemory;
    }
  };
  run_threads([](void* f) { (*static_cast<decltype(body)*>(f))(); }, &body, threads);
  return status;
}
