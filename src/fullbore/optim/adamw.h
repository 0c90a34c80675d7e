#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fullbore/optim/judge.h"
#include "fullbore/params/runtime.h"
#include "fullbore/params/unit.h"

namespace fullbore {

// Where the fp32 master of a 16-bit weight is: see kernels::AdamWState.
enum class Master : uint8_t { Shared, Separate };

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  Master master = Master::Shared;       // Only bf16 can share. fp16 keeps them apart, and fp32 needs none.
  at::ScalarType moments = at::kFloat;  // fp32, bf16, or uint8 for 8-bit codes.
};

// AdamW over a rank's units.
class AdamW {
 public:
  AdamW(const std::vector<Unit*>& units, const AdamWOptions& options, const Runtime& runtime);

  // Sets a trainable parameter's master, and so its weight.
  void set_master(const Parameter& parameter, const at::Tensor& values);
  at::Tensor master(const Parameter& parameter) const;

  // Updates the weights, or on a skipped step leaves all state as it is. Either way it clears the gradients.
  void step(double lr, const Verdict& verdict);

  // Lets the parameters read the weights that step() would give them, until the next step(). This takes one
  // more copy of the weights and changes no state, so there is nothing to undo when the verdict turns out
  // otherwise.
  void preview(double lr, const Verdict& verdict);
  // Allocates that copy, so that a run does not find out late that it lacks the memory.
  void prepare_previews();

  // Weights, masters, moments and gradients.
  std::vector<at::Tensor> buffers() const;

 private:
  struct UnitState {
    Unit* unit;
    kernels::AdamWState flat;
    at::Tensor previewed;
  };

  kernels::AdamWState state_of(const Parameter& parameter) const;
  kernels::AdamWStep next_step(const Slot& slot, double lr, const Verdict& verdict) const;

  AdamWOptions options_;
  const Runtime& runtime_;
  std::vector<UnitState> states_;
  int64_t updates_ = 0;
  bool previewing_ = false;
};

}  // namespace fullbore
