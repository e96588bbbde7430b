// The layers that act on each token alone, on strips. Their parameters stack the groups, and a bias may be absent.
// A layer whose weight is absent is left out. The structs are mirrored in interface.py.
#pragma once

#include "strip.h"

struct Norm {
  Tensor weight, bias;
  double eps;
  i64 is_fixed;  // a batch norm in evaluation, whose statistics are already in the weight and the bias

  bool is_float32() const { return all_float32(weight, bias); }

  // Zero mean and unit variance over the channels. `inverse_std` receives 1 / deviation.
  void standardise(const Strip& strip, const Vec* in, Vec* out, i64 channels, Vec* inverse_std) const;
  void affine(const Strip& strip, const Vec* in, Vec* out, i64 channels) const;
  void apply(const Strip& strip, const Vec* in, Vec* out, i64 channels) const;

 private:
  void moments(const Vec* in, i64 channels, Vec (&mean)[kStep], Vec (&gain)[kStep]) const;
};

struct Linear {
  Tensor weight, bias;

  bool is_float32() const { return all_float32(weight, bias); }
  i64 inputs() const { return weight.size[1]; }
};

// One group's linear layer.
struct Matrix {
  const Strip& strip;
  const float *weight, *bias;
  i64 inputs, outputs;
  Precision precision;

  Matrix(const Strip& strip, const Linear& layer, i64 outputs, Precision precision)
      : strip(strip),
        weight(strip.part(layer.weight, outputs * layer.inputs())),
        bias(strip.part(layer.bias, outputs)),
        inputs(layer.inputs()),
        outputs(outputs),
        precision(precision) {}

  // `count` output channels from `from` on, of all the inputs.
  void some_outputs(const Vec* in, Vec* out, i64 from, i64 count) const {
    multiply({weight + from * inputs, inputs, 1}, in, out, count, inputs, {false, bias ? bias + from : nullptr});
  }

  // What `count` input channels from `from` on add to all the outputs. The sum begins at channel `first`, and the
  // sum that begins at 0 has the bias.
  void of_some_inputs(const Vec* in, Vec* out, i64 from, i64 count, i64 first = 0) const {
    multiply({weight + from, inputs, 1}, in, out, outputs, count, {from > first, first ? nullptr : bias});
  }

  // The same two, for the gradient of the input.
  void some_input_grads(const Vec* grad, Vec* out, i64 from, i64 count) const {
    multiply({weight + from, 1, inputs}, grad, out, count, outputs, {});
  }
  void input_grads_of_some_outputs(const Vec* grad, Vec* out, i64 from, i64 count) const {
    multiply({weight + from * inputs, 1, inputs}, grad, out, inputs, count, {from > 0});
  }

  void multiply(Scalars a, const Vec* in, Vec* out, i64 rows, i64 depth, Start start) const {
    const bool ends_in_few = strip.count - (strip.vectors - 1) * kLanes <= kFewLanes;
    const i64 whole = strip.vectors - (ends_in_few && a.column == 1 && precision == Precision::kFloat32);
    if (whole) gemm(a, {floats(in), kStripTokens}, {floats(out), kStripTokens}, rows, whole, depth, start, precision);
    if constexpr (kFewLanes > 0) {
      if (whole == strip.vectors) return;
      gemm_few_lanes(a, {floats(in + whole), kStripTokens}, {floats(out + whole), kStripTokens}, rows, depth, start);
    }
  }
};

// GELU; or scale * relu(x) ** 2 + bias, with one pair of scalars per group; or else nothing.
struct Activation {
  Tensor scale, bias;
  i64 is_gelu;

  bool is_float32() const { return all_float32(scale, bias); }
  void apply(const Strip& strip, Vec* x, i64 channels) const;
};

struct FeedForward {
  Norm norm;
  Linear fc1;
  Activation activation;
  Linear fc2;

  bool is_float32() const { return all_float32(norm, fc1, activation, fc2); }
  i64 width() const { return fc1.inputs(); }
  i64 hidden() const { return fc2.inputs(); }

  // out = fc2(activation(fc1(norm(in)))), over the hidden units from `begin` to `end`. `normed` (width channels) and
  // `z` (kChunk channels) are scratch.
  void apply(const Strip& strip, const Vec* in, Vec* out, Vec* normed, Vec* z, i64 begin, i64 end,
             Precision precision) const;
};
