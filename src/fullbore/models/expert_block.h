#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "fullbore/models/decoder_block.h"
#include "fullbore/nn/experts.h"

namespace fullbore {

// Takes the place of a layer's MLP. Every rank declares all experts, and has storage for its own.
class ExpertBlock : public DecoderBlock {
 public:
  ExpertBlock(const std::shared_ptr<const Blueprint>& blueprint, size_t layer);

  nn::Tensors forward(const nn::Pass& pass, const nn::Tensors& inputs) override;
  nn::BlockCost cost(const nn::Microbatch& typical) const override;

 private:
  nn::Router declare_router(const std::string& name, size_t layer);
  nn::Expert declare_expert(const std::string& scope, int expert_rank);

  nn::Norm norm_;
  nn::Mixture mixture_;
};

}  // namespace fullbore
