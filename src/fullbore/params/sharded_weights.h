#pragma once

#include <ATen/core/Tensor.h>

#include "fullbore/memory/stream.h"
#include "fullbore/params/owners.h"
#include "fullbore/params/runtime.h"
#include "fullbore/params/unit.h"

namespace fullbore {

// The weights of a unit on one replica: its working weights, and the whole while a block needs it.
class ShardedWeights {
 public:
  ShardedWeights(const Unit& unit, const Owners& owners, const Runtime& runtime);

  // Starts to gather the whole. Calls nest, since several blocks may use a unit.
  void gather(Stream& stream);
  // Waits for it, and lends it to the parameters.
  void bind() const;
  void release();
  bool is_gathered() const { return users_ > 0; }

  // A *preview* is a second set of working weights, which can be tried before the first is changed.
  enum class Version : uint8_t { Settled, Preview };
  void prepare_previews();

  // Some of the elements that this rank has state for.
  at::Tensor at(const Extent& elements, Version version = Version::Settled) const;
  // Says that every replica has written its elements of this version. Later gathers read it.
  void publish(Version version);

 private:
  const at::Tensor& working(Version version) const {
    return version == Version::Settled ? settled_ : preview_;
  }

  const Unit& unit_;
  const Owners& owners_;
  const Runtime& runtime_;
  at::Tensor settled_;
  at::Tensor preview_;
  Version published_ = Version::Settled;
  bool stale_ = true;  // The other shard groups' parts of the working weights.

  int users_ = 0;
  at::Tensor whole_;
  Event arrived_;
};

}  // namespace fullbore
