// The backward passes of half_layers.cpp. Norms and the FFN's hidden layer are computed again, not stored.
// The layers whose names begin with d receive the partial sums of partial_sums.h.
#include "layers.h"
#include "partial_sums.h"

namespace {

class NormBackward {
 public:
  NormBackward(const Norm& norm, i64 width)
      : norm_(norm), width_(width), standardised_(width * kStep), inverse_std_(kStep), dweight_(width), dbias_(width) {}

  void forward(const Strip& strip, Vec* x) {
    norm_.standardise(strip, x, standardised_, width_, inverse_std_);
    norm_.affine(strip, standardised_, x, width_);
  }

  // From the gradient of the output to that of the input, in place.
  void backward(const Strip& strip, Vec* grad) {
    const Vec *standardised = standardised_, *inverse_std = inverse_std_;
    const float* weight = strip.part(norm_.weight, width_);
    dweight_.add(strip, 0, width_, [=](i64 i) { return grad[i] * standardised[i]; });
    dbias_.add(strip, 0, width_, [=](i64 i) { return grad[i]; });
    Vec mean[kStep] = {}, projection[kStep] = {};
    strip.each(width_, [&](i64 c, i64 i) {
      grad[i] *= weight[c];
      mean[i - c * kStep] += grad[i];
      projection[i - c * kStep] += grad[i] * standardised[i];
    });
    const float share = 1.f / width_;
    strip.each(width_, [&](i64 c, i64 i) {
      const i64 v = i - c * kStep;
      grad[i] = (grad[i] - (mean[v] + standardised[i] * projection[v]) * share) * inverse_std[v];
    });
  }

  void flush(const Share& share, const Norm& dnorm) {
    dweight_.flush(share, dnorm.weight);
    dbias_.flush(share, dnorm.bias);
  }

 private:
  const Norm& norm_;
  i64 width_;
  Buffer standardised_, inverse_std_;
  ChannelSums dweight_, dbias_;
};

void add_to(const Strip& strip, Vec* sum, const Vec* term, i64 channels) {
  strip.each(channels, [=](i64, i64 i) { sum[i] += term[i]; });
}

class FeedForwardBackward {
 public:
  FeedForwardBackward(const FeedForward& ffn, Precision precision)
      : ffn_(ffn),
        precision_(precision),
        norm_(ffn.norm, ffn.width()),
        dweight1_(ffn.width(), precision),
        dweight2_(ffn.width(), precision),
        dbias1_(ffn.hidden()),
        dbias2_(ffn.width()),
        z_(kChunk * kStep),
        dz_(kChunk * kStep) {}

  // Sets `dx`, and spoils `x`.
  void run(const Strip& strip, Vec* x, const Vec* grad, Vec* dx, const Share& share, const FeedForward& dffn) {
    const i64 width = ffn_.width(), hidden = ffn_.hidden();
    const Matrix first(strip, ffn_.fc1, hidden, precision_), second(strip, ffn_.fc2, width, precision_);
    Vec *z = z_, *dz = dz_;
    norm_.forward(strip, x);
    dweight1_.set_columns(strip, x);
    dweight2_.set_columns(strip, grad);
    dbias2_.add(strip, 0, width, [=](i64 i) { return grad[i]; });
    for (i64 from = 0; from < hidden; from += kChunk) {
      const i64 count = std::min(kChunk, hidden - from);
      first.some_outputs(x, z, from, count);
      second.some_input_grads(grad, dz, from, count);
      strip.each_few(count, [=](i64 i) { gelu<kTogether, true>(z + i, dz + i); });
      dbias1_.add(strip, from, count, [=](i64 i) { return dz[i]; });
      dweight2_.add(strip, z, from, count, share.of(dffn.fc2.weight), strip.index == share.first);
      dweight1_.add(strip, dz, from, count, share.of(dffn.fc1.weight), strip.index == share.first);
      first.input_grads_of_some_outputs(dz, dx, from, count);
    }
    norm_.backward(strip, dx);
  }

  void flush(const Share& share, const FeedForward& dffn) {
    norm_.flush(share, dffn.norm);
    dbias1_.flush(share, dffn.fc1.bias);
    dbias2_.flush(share, dffn.fc2.bias);
  }

 private:
  const FeedForward& ffn_;
  Precision precision_;
  NormBackward norm_;
  OuterProducts dweight1_, dweight2_;
  ChannelSums dbias1_, dbias2_;
  Buffer z_, dz_;
};

}  // namespace

// Of out = y + mask * ffn(y), with GELU, whose gradient is grad + shift. `shift` is (images, groups, width), or absent.
// The gradient of fc2's weight comes transposed. `dy` may be `grad`.
EXPORT Status ffn_backward(const Extent& extent, const Tensor& grad, const Tensor& shift, const Tensor& y,
                           const FeedForward& ffn, const Tensor& mask, const Tensor& dy, const FeedForward& dffn,
                           Precision precision, i64 threads) {
  if (!all_float32(grad, shift, y, ffn, mask, dy, dffn)) return kWrongElementType;
  const i64 width = ffn.width(), size = width * kStep, shares = dffn.fc1.weight.size[0];
  return parallel_for(groups_of(y) * shares, threads, [&] {
    return [&, backward = FeedForwardBackward(ffn, precision), x = Buffer(size), total = Buffer(size),
            masked = Buffer(size), dx = Buffer(size)](i64 item) mutable {
      const Share share(item, shares, extent.strips());
      for (i64 index = share.first; index < share.end; ++index) {
        const Strip strip(extent, share.group, index);
        strip.read(grad, total);
        strip.prefetch_next(grad);
        strip.scale(total, {}, shift);
        if (index == share.first || !strip.is_dropped(mask)) {  // the first strip begins the sums
          std::copy_n(total.floats(), size * kLanes, masked.floats());
          strip.drop(masked, width, mask);
          strip.read(y, x);
          strip.prefetch_next(y);
          backward.run(strip, x, masked, dx, share, dffn);
          add_to(strip, total, dx, width);
        }
        strip.write(dy, total);
      }
      backward.flush(share, dffn);
    };
  });
}

// Of shortcut = gate * x; normed = norm(shortcut); out = mask * linear(normed), from the gradients of any of the three.
// Each layer and factor may be absent. `sums` is scratch for `dgate`, as in `projection_ffn`.
EXPORT Status norm_linear_backward(const Extent& extent, const Tensor& dshortcut, const Tensor& dnormed,
                                   const Tensor& dout, const Tensor& x, const Tensor& gate, const Norm& norm,
                                   const Linear& linear, const Tensor& mask, const Tensor& dx, const Tensor& sums,
                                   const Tensor& dgate, const Norm& dnorm, const Linear& dlinear, i64 shares,
                                   Precision precision, i64 threads) {
  if (!all_float32(dshortcut, dnormed, dout, x, gate, norm, linear, mask, dx, sums, dgate, dnorm, dlinear)) {
    return kWrongElementType;
  }
  const i64 width = channels_of(x), size = width * kStep, outputs = channels_of(dout);
  const Status status = parallel_for(groups_of(x) * shares, threads, [&] {
    return [&, through_norm = NormBackward(norm, width), dweight = OuterProducts(width, precision),
            dbias = ChannelSums(outputs), data = Buffer(size), total = Buffer(size),
            chunk = Buffer(kChunk * kStep)](i64 item) mutable {
      const Share share(item, shares, extent.strips());
      Vec *own = data, *sum = total, *grad = chunk;
      for (i64 index = share.first; index < share.end; ++index) {
        const Strip strip(extent, share.group, index);
        const auto add = [&](const Tensor& term) {
          if (!term.data) return;
          strip.read(term, own);
          strip.prefetch_next(term);
          add_to(strip, sum, own, width);
        };
        strip.read(x, own);
        strip.prefetch_next(x);
        strip.scale(own, gate);
        if (norm.weight.data) through_norm.forward(strip, own);
        if (outputs) {
          dweight.set_columns(strip, own);
        } else {
          total.clear();
        }
        for (i64 from = 0; from < outputs; from += kChunk) {
          const i64 count = std::min(kChunk, outputs - from);
          strip.read(dout, grad, from, count);
          strip.drop(grad, count, mask);
          dbias.add(strip, from, count, [=](i64 i) { return grad[i]; });
          dweight.add(strip, grad, from, count, share.of(dlinear.weight), index == share.first);
          Matrix(strip, linear, outputs, precision).input_grads_of_some_outputs(grad, sum, from, count);
        }
        strip.prefetch_next(dout);
        add(dnormed);
        if (norm.weight.data) through_norm.backward(strip, sum);
        add(dshortcut);
        if (gate.data) {
          strip.read(x, own);
          strip.each(width, [=](i64, i64 i) { own[i] *= sum[i]; });
          strip.sum_by_image(own, sums);
          strip.scale(sum, gate);
        }
        strip.write(dx, sum);
      }
      through_norm.flush(share, dnorm);
      dbias.flush(share, dlinear.bias);
    };
  });
  if (gate.data) add_up_images(extent, sums, dgate, 1.f);
  return status;
}
