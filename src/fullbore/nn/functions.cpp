#include "fullbore/nn/functions.h"

#include <ATen/ops/add.h>

#include "fullbore/nn/tensor_parallel.h"

namespace fullbore::nn {

Tensor activate(const Pass& pass, kernels::Activation activation, const Tensor& x, const Tensor& up) {
  Operation operation({x, up});
  const Tensor out = pass.empty_like(x);
  pass.kernels().activate(activation, x, up, out);
  return operation.finish(out, [&pass, activation, x = pass.save(x),
                                up = pass.save(up)](const Tensors& grads) {
    Tensors grad_inputs{pass.empty_like(x.get()), pass.empty_like(up.get())};
    pass.kernels().activate_backward(activation, x.get(), up.get(), grads[0], grad_inputs[0], grad_inputs[1]);
    return grad_inputs;
  });
}

Tensor rotate(const Pass& pass, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const auto turn = [&pass, cos, sin](const Tensor& in, bool inverse) {
    Tensor out = pass.empty_like(in);
    pass.kernels().rotate(in, cos, sin, inverse, out);
    return out;
  };
  Operation operation({x});
  return operation.finish(turn(x, /*inverse=*/false),
                          [turn](const Tensors& grads) { return Tensors{turn(grads[0], /*inverse=*/true)}; });
}

kernels::Dropout dropout_at(const Pass& pass, std::string_view site, float probability) {
  kernels::Dropout dropout{.probability = pass.training ? probability : 0,
                           .key = pass.random.with(site),
                           .first_sample = pass.microbatch.first_sample};
  if (pass.peers.sequence) {
    dropout.first_token = own_tokens(pass, pass.microbatch.targets.numel()).begin;
    dropout.length = pass.microbatch.targets.size(1);
  }
  return dropout;
}

Tensor dropout(const Pass& pass, const Tensor& x, const kernels::Dropout& dropout, const Tensor& residual) {
  const auto drop = [&pass, dropout](const Tensor& in, const Tensor& addend) {
    Tensor out = pass.empty_like(in);
    pass.kernels().dropout(in, dropout, addend, out);
    return out;
  };
  Operation operation({x, residual});
  return operation.finish(drop(x, residual),
                          [drop](const Tensors& grads) { return Tensors{drop(grads[0], {}), grads[0]}; });
}

Tensor add(const Pass& pass, const Tensor& x, const Tensor& y) {
  Operation operation({x, y});
  Tensor out = pass.empty_like(x);
  at::add_out(out, x, y);
  return operation.finish(out, [](const Tensors& grads) { return Tensors{grads[0], grads[0]}; });
}

Tensor attend(const Pass& pass, const kernels::QueryKeyValue& in, const kernels::Attention& attention) {
  Operation operation({in.query, in.key, in.value});
  const Tensor out = pass.empty_like(in.query);
  const Tensor log_sum_exp = pass.empty({out.size(0), out.size(2), out.size(1)}, at::kFloat);
  pass.kernels().attend(in, attention, out, log_sum_exp);

  return operation.finish(out, [&pass, attention, query = pass.save(in.query), key = pass.save(in.key),
                                value = pass.save(in.value), out = pass.save(out),
                                log_sum_exp = pass.save(log_sum_exp)](const Tensors& grads) {
    const kernels::QueryKeyValue in{query.get(), key.get(), value.get()};
    const kernels::QueryKeyValue grad_in{pass.empty_like(in.query), pass.empty_like(in.key),
                                         pass.empty_like(in.value)};
    pass.kernels().attend_backward(in, attention, out.get(), log_sum_exp.get(), grads[0], grad_in);
    return Tensors{grad_in.query, grad_in.key, grad_in.value};
  });
}

}  // namespace fullbore::nn
