#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "fullbore/comm/layout.h"
#include "fullbore/models/decoder.h"
#include "fullbore/nn/block.h"
#include "fullbore/nn/linear.h"
#include "fullbore/nn/norm.h"
#include "fullbore/params/extent.h"

namespace fullbore {

// What a decoder is built from on one rank.
struct Blueprint {
  DecoderConfig config;
  Position position;

  // This tensor rank's share of so many.
  Extent share_of(int64_t count) const {
    return Extent{0, count}.part(position.tensor_rank(), position.layout.tp);
  }
  // With one tensor rank, nothing is divided.
  Division divide(int dim, const Extent& own, int sharers = 1) const;
  // An embedding or a head, divided by rows.
  std::shared_ptr<Parameter> make_table(std::string name, int64_t rows, int64_t zero_row = -1) const;
};

// What the blocks of a decoder have in common.
class DecoderBlock : public nn::Block {
 public:
  DecoderBlock(std::string name, std::shared_ptr<const Blueprint> blueprint)
      : Block(std::move(name)), blueprint_(std::move(blueprint)) {}

 protected:
  // What a norm, an activation or a softmax costs for each element, in the FLOP of a matrix product.
  static constexpr double kElementCost = 60;

  const Blueprint& blueprint() const { return *blueprint_; }
  const DecoderConfig& config() const { return blueprint_->config; }

  // A layer from the residual stream, of whose `outputs` this rank computes its `own`, as do its `sharers`.
  nn::Linear declare_reader(const std::string& name, int64_t outputs, const Extent& own, bool bias,
                            int sharers = 1);
  // A layer to the residual stream, of whose `inputs` this rank has its `own`.
  nn::Linear declare_writer(const std::string& name, int64_t inputs, const Extent& own, bool bias);
  nn::Norm declare_stream_norm(const std::string& name);
  nn::Norm declare_head_norm(const std::string& name);

  static kernels::Dropout dropout_at(const nn::Pass& pass, std::string_view site,
                                     std::optional<double> probability);
  // residual + dropout(layer(x))
  nn::Tensor write_back(const nn::Pass& pass, const nn::Tensor& x, const nn::Linear& layer,
                        const nn::Tensor& residual) const;

  // Of the block's weights but those that a token leaves unused, and of passes over `elements` values a token
  // in F and in I. Like every cost, it is that of all tensor ranks together, so that each comes to the same
  // stages.
  nn::BlockCost cost_of(const nn::Microbatch& microbatch, int64_t elements, int64_t unused_weights = 0) const;

 private:
  nn::Norm declare_norm(const std::string& name, int64_t size, const Division& division);
  Parameter* declare_bias(const std::string& layer, int64_t size, const Division& division);
  nn::Split if_parallel(nn::Split split) const;

  std::shared_ptr<const Blueprint> blueprint_;
};

}  // namespace fullbore
