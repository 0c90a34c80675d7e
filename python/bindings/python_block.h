#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fullbore/nn/block.h"
#include "fullbore/nn/embedding.h"
#include "fullbore/nn/foreign.h"
#include "fullbore/nn/linear.h"

namespace fullbore::bindings {

// What Python may do during one forward of one block. It names parameters by their places in the block.
struct PythonPass {
  const nn::Pass& pass;
  const std::vector<Parameter*>& parameters;
  int block;

  int64_t microbatch() const { return pass.microbatch.first_sample; }
  uint64_t seed() const { return pass.random.with(microbatch()).bits(); }

  nn::Tensor stand_in(int parameter) const { return nn::stand_in(pass, *at(parameter)); }
  nn::Kept keep(const nn::Tensor& tensor) const { return {pass, parameters, tensor}; }

  // These two take a contiguous x.
  nn::Tensor linear(const nn::Tensor& x, int weight, std::optional<int> bias) const {
    return nn::linear(pass, x, {at(weight), at(bias)});
  }
  nn::Tensor transposed_linear(const nn::Tensor& x, int weight, std::optional<int> bias) const {
    return nn::transposed_linear(pass, x, *at(weight), at(bias));
  }
  nn::Tensor embed(const nn::Tensor& ids, int table, int64_t padding_row) const {
    return nn::embed(pass, ids, {at(table), padding_row});
  }
  nn::Tensor loss_term(const nn::Tensor& term) const { return nn::loss_term(pass, term); }

  Parameter* at(std::optional<int> place) const { return place ? parameters.at(*place) : nullptr; }
};

using PythonForward = std::function<nn::Tensors(PythonPass, nn::Tensors)>;

class PythonBlock : public nn::Block {
 public:
  // All blocks share one `forward`, which outlives them.
  PythonBlock(std::string name, int index, const std::vector<std::shared_ptr<Parameter>>& parameters,
              nn::Skips skips, nn::BlockCost cost, const PythonForward& forward)
      : Block(std::move(name), std::move(skips)), index_(index), cost_(cost), forward_(forward) {
    for (const auto& parameter : parameters) declare(parameter);
  }

  nn::Tensors forward(const nn::Pass& pass, const nn::Tensors& inputs) override {
    return forward_({pass, uses().dense, index_}, inputs);
  }
  nn::BlockCost cost(const nn::Microbatch& /*typical*/) const override { return cost_; }

 private:
  int index_;
  nn::BlockCost cost_;
  const PythonForward& forward_;
};

}  // namespace fullbore::bindings
