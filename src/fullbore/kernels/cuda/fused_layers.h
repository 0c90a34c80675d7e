#pragma once

#include <ATen/ops/sum.h>

#include "fullbore/kernels/cuda/call.h"
#include "fullbore/kernels/cuda/catalog.h"
#include "fullbore/kernels/cuda/library.h"

namespace fullbore::kernels::cuda {

// From the tensors of kernels.h to the kernels of catalog.h.
template <class Launcher>
class FusedLayers {
 public:
  static Kernels table() {
    Kernels kernels = library_kernels();
    kernels.norm = norm;
    kernels.norm_backward = norm_backward;
    kernels.activate = activate;
    kernels.activate_backward = activate_backward;
    kernels.rotate = rotate;
    kernels.dropout = dropout;
    kernels.cross_entropy = cross_entropy;
    kernels.log_sum_exp = log_sum_exp;
    kernels.softmax_gradient = softmax_gradient;
    kernels.gather_rows = gather_rows;
    kernels.add_rows = add_rows;
    kernels.mix_rows = mix_rows;
    kernels.mix_rows_backward = mix_rows_backward;
    return kernels;
  }

 private:
  static bool fits_a_team(const Tensor& x) { return x.size(-1) > 0 && x.size(-1) <= kWidestNorm; }

  template <class T>
  static NormInput<T> norm_input(Call<T> call, const Tensor& x, const Norm& norm) {
    return {.rows = x.numel() / x.size(-1),
            .width = x.size(-1),
            .centered = norm.kind == NormKind::Layer,
            .eps = norm.eps,
            .x = call.like(x),
            .weight = call.get(norm.weight, x.size(-1))};
  }

  static void norm(const Tensor& x, const Norm& norm, const Tensor& out) {
    if (!fits_a_team(x)) return reference_kernels().norm(x, norm, out);
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return Normalize<T>{norm_input(call, x, norm), call.get_or_none(norm.bias, x.size(-1)), call.like(out)};
    });
  }

  static void norm_backward(const Tensor& x, const Norm& norm, const Tensor& grad_out,
                            const Tensor& grad_residual, const NormGradients& grads) {
    if (!fits_a_team(x)) return reference_kernels().norm_backward(x, norm, grad_out, grad_residual, grads);
    Tensor weight_sums;
    Tensor bias_sums;
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      const NormInput<T> in = norm_input(call, x, norm);
      const auto sums_for = [&](const Tensor& gradient, Tensor& sums) {
        if (call.template get_or_none<float>(gradient, in.width) == nullptr)
          return static_cast<float*>(nullptr);
        sums = gradient.new_empty({NormalizeBackward<T>::grid_for(in).teams, in.width});
        return sums.data_ptr<float>();
      };
      return NormalizeBackward<T>{.in = in,
                                  .grad_out = call.like(grad_out),
                                  .grad_residual = call.like_or_none(grad_residual),
                                  .grad_x = call.like(grads.input),
                                  .weight_sums = sums_for(grads.weight, weight_sums),
                                  .bias_sums = sums_for(grads.bias, bias_sums)};
    });
    if (Tensor gradient = grads.weight; gradient.defined()) at::sum_out(gradient, weight_sums, 0);
    if (Tensor gradient = grads.bias; gradient.defined()) at::sum_out(gradient, bias_sums, 0);
  }

  static void activate(Activation activation, const Tensor& x, const Tensor& up, const Tensor& out) {
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return Activate<T>{{activation, x.numel(), call.like(x), call.like_or_none(up)}, call.like(out)};
    });
  }

  static void activate_backward(Activation activation, const Tensor& x, const Tensor& up,
                                const Tensor& grad_out, const Tensor& grad_x, const Tensor& grad_up) {
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return ActivateBackward<T>{.in = {activation, x.numel(), call.like(x), call.like_or_none(up)},
                                 .grad_out = call.like(grad_out),
                                 .grad_x = call.like(grad_x),
                                 .grad_up = up.defined() ? call.like(grad_up) : nullptr};
    });
  }

  static void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool inverse, const Tensor& out) {
    FULLBORE_ASSERT(x.dim() == 4 && x.size(3) % 2 == 0, x.sizes(), " are not heads that divide into pairs");
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return Rotate<T>{.tokens = x.size(0) * x.size(1),
                       .length = x.size(1),
                       .heads = static_cast<int>(x.size(2)),
                       .pairs = static_cast<int>(x.size(3) / 2),
                       .inverse = inverse,
                       .cos = call.template get<float>(cos, {x.size(1), x.size(3) / 2}),
                       .sin = call.template get<float>(sin, cos.sizes()),
                       .x = call.like(x),
                       .out = call.like(out)};
    });
  }

  static void dropout(const Tensor& x, const Dropout& dropout, const Tensor& residual, const Tensor& out) {
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return Drop<T>{.rows = x.size(0) * x.size(1),
                     .width = x.size(2),
                     .mask = {dropout.probability, dropout.key},
                     .first_sample = dropout.first_sample,
                     .first_token = dropout.first_token,
                     .length = dropout.length > 0 ? dropout.length : x.size(1),
                     .x = call.get(x, {x.size(0), x.size(1), x.size(2)}),
                     .residual = call.like_or_none(residual),
                     .out = call.like(out)};
    });
  }

  template <class T>
  static Logits logits_of(Call<T> call, const Tensor& logits) {
    const int64_t rows = logits.size(0), width = logits.size(1);
    return {rows, width, call.template get<float>(logits, {rows, width})};
  }

  template <class T>
  static LogitGradient<T> gradient_of(Call<T> call, const Tensor& logits, const Tensor& targets, float scale,
                                      const Tensor& grad_logits) {
    return {call.template get<int64_t>(targets, logits.size(0)), kIgnoredTarget, scale,
            call.get(grad_logits, logits.sizes())};
  }

  static void cross_entropy(const Tensor& logits, const Tensor& targets, float grad_scale,
                            const Tensor& losses, const Tensor& grad_logits) {
    launch_for<Launcher>(grad_logits, [&]<class T>(Call<T> call) {
      return CrossEntropy<T>{.logits = logits_of(call, logits),
                             .grad = gradient_of(call, logits, targets, grad_scale, grad_logits),
                             .losses = call.template get<float>(losses, logits.size(0))};
    });
  }

  static void log_sum_exp(const Tensor& logits, const Tensor& out) {
    const Call<float> call(logits);
    Launcher::launch(LogSumExp{logits_of(call, logits), call.get(out, logits.size(0))}, logits.device());
  }

  static void softmax_gradient(const Tensor& logits, const Tensor& log_sum_exp, const Tensor& targets,
                               int64_t first_class, float grad_scale, const Tensor& grad_logits) {
    launch_for<Launcher>(grad_logits, [&]<class T>(Call<T> call) {
      return SoftmaxGradient<T>{.logits = logits_of(call, logits),
                                .grad = gradient_of(call, logits, targets, grad_scale, grad_logits),
                                .log_sum_exp = call.template get<float>(log_sum_exp, logits.size(0)),
                                .first_class = first_class};
    });
  }

  static void gather_rows(const Tensor& table, const Tensor& rows, const Tensor& out) {
    launch_for<Launcher>(table, [&]<class T>(Call<T> call) {
      return GatherRows<T>{.count = rows.numel(),
                           .width = table.size(1),
                           .rows = call.template get<int64_t>(rows, rows.numel()),
                           .table = call.like(table),
                           .out = call.get(out, {rows.numel(), table.size(1)})};
    });
  }

  static void add_rows(const Tensor& x, const Tensor& rows, const Tensor& table) {
    const auto sorted = rows.sort(/*stable=*/true, 0, /*descending=*/false);
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return AddRows<T>{.count = x.size(0),
                        .width = x.size(1),
                        .rows = call.template get<int64_t>(std::get<0>(sorted), x.size(0)),
                        .sources = call.template get<int64_t>(std::get<1>(sorted), x.size(0)),
                        .x = call.like(x),
                        .table = call.template get<float>(table, {table.size(0), x.size(1)})};
    });
  }

  template <class T>
  static Mixture mixture_of(Call<T> call, const Tensor& rows, const Tensor& weights, int64_t width) {
    return {.tokens = rows.size(0),
            .terms = rows.size(1),
            .width = width,
            .rows = call.template get<int64_t>(rows, rows.sizes()),
            .weights = call.template get_or_none<float>(weights, rows.sizes())};
  }

  static void mix_rows(const Tensor& x, const Tensor& rows, const Tensor& weights, const Tensor& addend,
                       const Tensor& out) {
    launch_for<Launcher>(x, [&]<class T>(Call<T> call) {
      return MixRows<T>{.mixture = mixture_of(call, rows, weights, x.size(1)),
                        .x = call.like(x),
                        .addend = call.get_or_none(addend, out.sizes()),
                        .out = call.get(out, {rows.size(0), x.size(1)})};
    });
  }

  static void mix_rows_backward(const Tensor& x, const Tensor& rows, const Tensor& weights,
                                const Tensor& grad_out, const Tensor& grad_x, const Tensor& grad_weights) {
    launch_for<Launcher>(grad_x, [&]<class T>(Call<T> call) {
      return MixRowsBackward<T>{.mixture = mixture_of(call, rows, weights, grad_x.size(1)),
                                .x = grad_weights.defined() ? call.like(x) : nullptr,
                                .grad_out = call.get(grad_out, {rows.size(0), grad_x.size(1)}),
                                .grad_x = call.get(grad_x, {rows.numel(), grad_x.size(1)}),
                                .grad_weights = call.template get_or_none<float>(grad_weights, rows.sizes())};
    });
  }
};

}  // namespace fullbore::kernels::cuda
