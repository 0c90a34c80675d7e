#include "fullbore/nn/experts.h"

#include <utility>

#include "fullbore/nn/dispatch.h"
#include "fullbore/nn/tensor_parallel.h"

namespace fullbore::nn {
namespace {

// This rank's experts on the lots of one wave, and what their backward needs.
class ExpertsOnWave {
 public:
  ExpertsOnWave(const Pass& pass, const Mixture& mixture, std::vector<Lot> lots)
      : pass_(pass), mixture_(mixture), lots_(std::move(lots)) {}

  void forward(const Tensor& x, const Tensor& out) {
    const Tensor gate = pass_.empty({x.size(0), mixture_.experts[0].gate->shape()[0]}, x.scalar_type());
    const Tensor up = pass_.empty_like(gate);
    const Tensor active = pass_.empty_like(gate);
    for (const auto& [index, rows] : lots_) {
      const Expert& expert = mixture_.experts[index];
      pass_.kernels().matmul(rows.in(x), expert.gate->weight().t(), {}, rows.in(gate));
      pass_.kernels().matmul(rows.in(x), expert.up->weight().t(), {}, rows.in(up));
      pass_.kernels().activate(mixture_.activation, rows.in(gate), rows.in(up), rows.in(active));
      pass_.kernels().matmul(rows.in(active), expert.down->weight().t(), {}, rows.in(out));
      kept_.push_back(
          {.x = trains(expert.gate) || trains(expert.up) ? save_shared(pass_, rows.in(x)) : Operand(),
           .active = trains(expert.down) ? pass_.save(rows.in(active)) : Saved()});
    }
    gate_ = pass_.save(gate);
    up_ = pass_.save(up);
  }

  void backward(const Tensor& grad_out, const Tensor& grad_x) const {
    const Tensor gate = gate_.get();
    const Tensor up = up_.get();
    const Tensor grad_active = pass_.empty_like(gate);
    const Tensor grad_gate = pass_.empty_like(gate);
    const Tensor grad_up = pass_.empty_like(gate);
    for (size_t lot = 0; lot < lots_.size(); ++lot) {
      const auto& [index, rows] = lots_[lot];
      const Expert& expert = mixture_.experts[index];
      pass_.kernels().matmul(rows.in(grad_out), expert.down->weight(), {}, rows.in(grad_active));
      pass_.kernels().activate_backward(mixture_.activation, rows.in(gate), rows.in(up), rows.in(grad_active),
                                        rows.in(grad_gate), rows.in(grad_up));
      pass_.kernels().matmul(rows.in(grad_gate), expert.gate->weight(), {}, rows.in(grad_x));
      pass_.kernels().matmul(rows.in(grad_up), expert.up->weight(), {.addend = rows.in(grad_x)},
                             rows.in(grad_x));
      defer_gradients(expert, kept_[lot], rows.in(grad_gate), rows.in(grad_up), rows.in(grad_out));
    }
  }

 private:
  // The inputs of a lot's products, for W.
  struct Inputs {
    Operand x;
    Saved active;
  };

  void defer_gradients(const Expert& expert, const Inputs& inputs, const Tensor& grad_gate,
                       const Tensor& grad_up, const Tensor& grad_out) const {
    WeightGradientQueue& queue = pass_.queue;
    if (trains(expert.down))
      queue.defer({add_product, inputs.active, save_shared_gradient(pass_, grad_out), expert.down});
    if (trains(expert.gate)) queue.defer({add_product, inputs.x, pass_.save(grad_gate), expert.gate});
    if (trains(expert.up)) queue.defer({add_product, inputs.x, pass_.save(grad_up), expert.up});
  }

  const Pass& pass_;
  const Mixture& mixture_;
  std::vector<Lot> lots_;
  std::vector<Inputs> kept_;  // By lot.
  Saved gate_;
  Saved up_;
};

// This tensor rank's term of the weighted sums.
Tensor consult(const Pass& pass, const Tensor& x, const Routing& routing, const Mixture& mixture) {
  Operation operation({x, routing.weights});
  Dispatch dispatch = plan_dispatch(pass, routing.choices, mixture.router.experts());
  std::vector<ExpertsOnWave> experts;
  experts.reserve(dispatch.waves.size());
  for (const Wave& wave : dispatch.waves) experts.emplace_back(pass, mixture, wave.lots);

  const Tensor rows = pass.empty({routing.choices.numel(), x.size(-1)}, x.scalar_type());
  pass.kernels().gather_rows(as_rows(x), dispatch.token_of_row, rows);
  const Tensor answers =
      round_trip(pass, dispatch.waves, rows,
                 [&](size_t wave, const Tensor& in, const Tensor& out) { experts[wave].forward(in, out); });
  const Tensor sums = pass.empty_like(x);
  pass.kernels().mix_rows(answers, dispatch.rows_of_token, routing.weights, {}, as_rows(sums));

  return operation.finish(
      sums, [&pass, experts = std::move(experts), waves = std::move(dispatch.waves),
             answers = pass.save(answers), rows_of_token = pass.save(dispatch.rows_of_token),
             weights = pass.save(routing.weights)](const Tensors& grads) {
        const Tensor grad_answers = answers.get();  // In place.
        const Tensor grad_weights = pass.empty_like(weights.get());
        pass.kernels().mix_rows_backward(grad_answers, rows_of_token.get(), weights.get(), as_rows(grads[0]),
                                         grad_answers, grad_weights);
        const Tensor grad_rows = round_trip(
            pass, waves, grad_answers,
            [&](size_t wave, const Tensor& in, const Tensor& out) { experts[wave].backward(in, out); });
        const Tensor grad_x = pass.empty_like(grads[0]);
        pass.kernels().mix_rows(grad_rows, rows_of_token.get(), {}, {}, as_rows(grad_x));
        return Tensors{grad_x, grad_weights};
      });
}

}  // namespace

Tensor mix_experts(const Pass& pass, const Tensor& x, const Mixture& mixture, const Tensor& residual) {
  const Tensor tokens = enter(pass, x);
  return leave(pass, consult(pass, tokens, route(pass, tokens, mixture.router), mixture), residual);
}

}  // namespace fullbore::nn
