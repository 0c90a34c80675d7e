#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "fullbore/base/random.h"
#include "fullbore/kernels/activation.h"

// The arithmetic of the layers. A back end is a table of these functions.
//
// Callers allocate the outputs. Tensors are contiguous unless a kernel says otherwise, and an undefined
// tensor means "none". Activations and weights share one of fp32, bf16 and fp16; arithmetic is in fp32 and a
// result is rounded once. No result depends on the number of threads. Any tensor may have no rows.
namespace fullbore::kernels {

using at::Tensor;

struct Epilogue {
  Tensor bias;    // [N]
  Tensor addend;  // [M, N] in the type of the output. It may be the output itself, which then accumulates.
};

enum class NormKind : uint8_t { Rms, Layer };

struct Norm {
  NormKind kind;
  float eps;
  Tensor weight;  // [H]
  Tensor bias;    // [H] or none
};

struct NormGradients {
  Tensor input;   // [rows, H]
  Tensor weight;  // [H] in fp32, overwritten; or none
  Tensor bias;    // The same.
};

// Whether an element is dropped depends on the key, its sample and its place in that sample, and on nothing
// else.
struct Dropout {
  float probability = 0;
  RandomKey key{0};
  int64_t first_sample = 0;  // The number, in the step's batch, of the tensor's first sample.
  // For the `dropout` kernel on a part of a microbatch. The rows of x are its tokens from `first_token` on,
  // and token t is at the position t % length of the sample first_sample + t / length.
  int64_t first_token = 0;
  int64_t length = 0;  // 0 means S.
};

// Causal attention. Head h reads the KV head h / (heads / kv_heads).
struct Attention {
  float scale;
  int64_t window = 0;      // Keeps the keys with position > query - window. 0 keeps all.
  Dropout dropout;         // On the probabilities.
  int64_t first_head = 0;  // The number, in the model, of the first query head. It only keys the dropout.
  // Where a row packs several documents: each token's position in its own, as [B, S] in int64 on the host; or
  // none. The query q of row b then sees no key before q - positions[b, q]. Each position is 0, or one more
  // than the last.
  Tensor positions;
};

// Or their gradients.
struct QueryKeyValue {
  Tensor query;  // [B, S, heads, D]
  Tensor key;    // [B, S, kv_heads, D]
  Tensor value;  // [B, S, kv_heads, D]
};

// A target with no loss and no gradient.
inline constexpr int64_t kIgnoredTarget = -100;

struct Kernels {
  // out[M, N] = a[M, K] b[K, N] + bias + addend. Either operand may be a transposed view. The output has the
  // operands' type, or fp32.
  void (*matmul)(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out);
  // sum[N], in fp32, += the sum of the rows of x[M, N].
  void (*add_row_sum)(const Tensor& x, const Tensor& sum);

  // Normalizes the rows of x[rows, H]. The backward works out their statistics again, and adds grad_residual
  // (or none) to the input's gradient.
  void (*norm)(const Tensor& x, const Norm& norm, const Tensor& out);
  void (*norm_backward)(const Tensor& x, const Norm& norm, const Tensor& grad_out,
                        const Tensor& grad_residual, const NormGradients& grads);

  // out = activation(x) * up, or activation(x) where there is no `up`.
  void (*activate)(Activation activation, const Tensor& x, const Tensor& up, const Tensor& out);
  void (*activate_backward)(Activation activation, const Tensor& x, const Tensor& up, const Tensor& grad_out,
                            const Tensor& grad_x, const Tensor& grad_up);

  // Turns the pairs (i, i + D/2) of x[B, S, heads, D] by the angles whose cos and sin are [S, D/2] in fp32.
  // The backward is the same with `inverse`.
  void (*rotate)(const Tensor& x, const Tensor& cos, const Tensor& sin, bool inverse, const Tensor& out);

  // out = dropout(x[B, S, H]) + residual (or none). It is its own backward.
  void (*dropout)(const Tensor& x, const Dropout& dropout, const Tensor& residual, const Tensor& out);

  // out is shaped like the query; log_sum_exp is [B, heads, S] in fp32.
  void (*attend)(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                 const Tensor& log_sum_exp);
  void (*attend_backward)(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                          const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads);

  // From logits[T, V] in fp32 and targets[T] in int64: losses[T] in fp32, and grad_logits[T, V], the gradient
  // of grad_scale * sum(losses). That may be the logits themselves, or 16-bit.
  void (*cross_entropy)(const Tensor& logits, const Tensor& targets, float grad_scale, const Tensor& losses,
                        const Tensor& grad_logits);

  // The two halves of cross_entropy, for logits[T, V] that are only the classes from `first_class` on. The
  // first gives out[T] in fp32, which is -inf where V is 0. The second takes that of all classes, and targets
  // among all classes: grad_logits = grad_scale * (exp(logit - log_sum_exp) - [class == target]).
  void (*log_sum_exp)(const Tensor& logits, const Tensor& out);
  void (*softmax_gradient)(const Tensor& logits, const Tensor& log_sum_exp, const Tensor& targets,
                           int64_t first_class, float grad_scale, const Tensor& grad_logits);

  // out[t] = table[rows[t]], with rows[T] in int64. A negative row gives zeros.
  void (*gather_rows)(const Tensor& table, const Tensor& rows, const Tensor& out);
  // table[rows[t]], in fp32, += x[t], in a fixed order. A negative row is passed over.
  void (*add_rows)(const Tensor& x, const Tensor& rows, const Tensor& table);

  // out[t] = the sum over k, in order, of weights[t, k] * x[rows[t, k]], plus addend[t] (or none). rows is
  // [T, K] in int64; weights is [T, K] in fp32, or none for ones.
  void (*mix_rows)(const Tensor& x, const Tensor& rows, const Tensor& weights, const Tensor& addend,
                   const Tensor& out);
  // For `rows` that name each row of x exactly once. grad_weights is [T, K] in fp32; where it is none, x is
  // not read. grad_x may be x itself.
  void (*mix_rows_backward)(const Tensor& x, const Tensor& rows, const Tensor& weights,
                            const Tensor& grad_out, const Tensor& grad_x, const Tensor& grad_weights);
};

// Plain ATen, for any device. It is the oracle of the others.
const Kernels& reference_kernels();

// The fastest that this build has for the device.
const Kernels& tuned_kernels(at::Device device);

}  // namespace fullbore::kernels
