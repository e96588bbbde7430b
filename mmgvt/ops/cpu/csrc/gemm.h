// The one matrix product that all kernels use.
#pragma once

#include "simd.h"

// The innermost loop takes so many rows of `a` and vectors of `b` at once, which fills the vector registers.
constexpr int kGemmRows = 6, kGemmVectors = kLanes == 16 ? 4 : 2;

// The output channels that a convolution's packed filters hold side by side. Mirrored in interface.py.
constexpr i64 kPanel = 64;

// What a product's factors are rounded to. Tensors and sums are always float32. Mirrored in interface.py.
enum class Precision : i64 { kFloat32 = 0, kBfloat16 = 1 };

// A matrix read one scalar at a time, with a step of 1 along either axis. Weights are read where torch keeps them:
// no copy outlives a call, so none can go stale.
struct Scalars {
  const float* data;
  i64 row, column;
};

// A matrix whose rows are whole vectors, and lie `pitch` floats apart.
template <class Float>
struct Vectors {
  Float* data;
  i64 pitch;
};

// What a sum begins with: the output's own value if it `adds`, else bias[row], else 0.
struct Start {
  bool adds = false;
  const float* bias = nullptr;
};

// c[m][v] = start + sum over k < depth of a[m][k] * b[k][v], for m < rows and v < vectors.
void gemm(Scalars a, Vectors<const float> b, Vectors<float> c, i64 rows, i64 vectors, i64 depth, Start start = {},
          Precision precision = Precision::kFloat32);

// This thread's next products bring `count` floats near, a few lines at a time, which hides the wait for memory behind
// their arithmetic. Two such requests can be under way. One that `is_urgent` is for the very next product.
void read_ahead(const float* first, i64 count, bool is_urgent = false);

// A vector whose first few lanes alone are in use is computed faster by dot products. With narrower vectors, none is.
constexpr i64 kFewLanes = kLanes == 16 ? 4 : 0;

// As `gemm` in float32 for one vector, of which it computes the first kFewLanes and zeroes the rest. `a.column` is 1.
void gemm_few_lanes(Scalars a, Vectors<const float> b, Vectors<float> c, i64 rows, i64 depth, Start start);
