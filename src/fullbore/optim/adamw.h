#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <vector>

#include "fullbore/memory/tier.h"
#include "fullbore/optim/judge.h"
#include "fullbore/optim/plain_state.h"
#include "fullbore/params/runtime.h"
#include "fullbore/params/store.h"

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

// AdamW over the pieces that a rank has state for. Offloaded state streams through it a piece at a time.
class AdamW {
 public:
  AdamW(ParameterStore& parameters, const AdamWOptions& options, const Runtime& runtime);

  // Sets a piece's master, and so its weights. Moments that are not given start from zero. Every piece is
  // written before the first step.
  void write(HeldUnit& held, const Piece& piece, const PlainState& plain);
  // A copy. The master of a frozen piece is its weights.
  PlainState read(HeldUnit& held, const Piece& piece);

  // The steps that were not skipped, for the bias correction.
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

  // Updates the weights, or on a skipped step leaves all state as it is. Either way it frees the gradients.
  void step(double lr, const Verdict& verdict);

  // Lets the parameters read the weights that step() would give them, until the next step(). This takes one
  // more copy of the working weights and changes no state, so there is nothing to undo when the verdict turns
  // out otherwise.
  void preview(double lr, const Verdict& verdict);
  // Allocates that copy, so that a run does not find out late that it lacks the memory.
  void prepare_previews();

 private:
  // Master, moments and scales of a piece share one buffer, so that they move together.
  struct Packed {
    Swappable bytes;
    Packed* next = nullptr;  // In the order of a step.
  };
  enum class Access : uint8_t { Read, Write };
  using Visit =
      std::function<void(HeldUnit&, const Piece&, const at::Tensor& gradient, const kernels::AdamWState&)>;

  void for_each_piece(Access access, const Visit& visit);
  void put_away(Packed& packed, Access access) const;
  kernels::AdamWStep next_step(const Piece& piece, double lr, const Verdict& verdict) const;

  ParameterStore& parameters_;
  AdamWOptions options_;
  const Runtime& runtime_;
  std::unordered_map<const Piece*, Packed> states_;
  int64_t updates_ = 0;
};

}  // namespace fullbore
