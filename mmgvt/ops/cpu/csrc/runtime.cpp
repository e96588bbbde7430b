#include "runtime.h"

#include <sys/mman.h>

#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {
using GompParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
GompParallel torch_pool = nullptr;
}  // namespace

EXPORT int interface_version() { return kInterfaceVersion; }

// Borrows torch's OpenMP runtime. A second pool would compete with torch's spinning threads.
EXPORT void use_thread_pool(GompParallel pool) { torch_pool = pool; }

void run_threads(void (*body)(void*), void* context, int threads) {
  if (torch_pool) return torch_pool(body, context, threads, 0);
  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(body, context);
  body(context);
  for (auto& helper : helpers) helper.join();
}

// 2 for AVX-512, 1 for AVX2, else 0. Call it in the portable build only.
EXPORT int instruction_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") ? 2 : 1;
#else
  return 0;
#endif
}

// 0 if the processor has no bfloat16 products; 2 if they are faster than float32's; or 1, as on Intel's, where they are
// not. Only the AVX-512 build has the instruction.
EXPORT int bfloat16_level() {
#if defined(__AVX512F__)
  constexpr unsigned kFeatures = 7, kMoreFeatures = 1, kAvx512Bfloat16 = 1 << 5;
  unsigned eax, ebx, ecx, edx;
  if (__get_cpuid_count(kFeatures, kMoreFeatures, &eax, &ebx, &ecx, &edx) && (eax & kAvx512Bfloat16)) {
    return __builtin_cpu_is("amd") ? 2 : 1;
  }
#endif
  return 0;
}

// Faulting in a fresh buffer 4 KB at a time can cost more than the kernel that fills it.
EXPORT void prefer_huge_pages(void* data, i64 bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr i64 kHugePage = 2 << 20;
  const i64 skip = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  if (bytes - skip >= kHugePage)
    madvise(static_cast<char*>(data) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

float* scratch(i64 count) {
  struct alignas(kFloatsPerLine * sizeof(float)) Line {
    float values[kFloatsPerLine];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local i64 capacity = 0;
  if (count > capacity) {
    lines.reset(new Line[ceil_div(count, kFloatsPerLine)]);
    prefer_huge_pages(lines.get(), count * sizeof(float));
    capacity = count;
  }
  return reinterpret_cast<float*>(lines.get());
}
