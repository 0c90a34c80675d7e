#pragma once

#include <ATen/core/Tensor.h>

#include "fullbore/base/exact_sum.h"
#include "fullbore/kernels/adamw_step.h"

// The arithmetic of the optimizer, on flat tensors that hold a whole number of tiles. A tensor's last tile is
// padded with zeros, which stay zeros. No result depends on the number of threads.
namespace fullbore::kernels {

using at::Tensor;

// One moment of AdamW. The type of `values` says how it is stored: fp32, bf16, or uint8 codes.
struct Moment {
  Tensor values;
  Tensor scales;  // With codes, an fp32 for each tile.
};

// Zero bits in `master`, `first` and `second` are a valid state with no history.
struct AdamWState {
  Tensor weights;  // fp32, bf16 or fp16: the master, rounded to nearest even.
  // Where the rest of the fp32 master is:
  //   none    the weights are fp32
  //   fp32    separate: here, whole
  //   int16   shared: the bf16 weights are its upper half and this remainder its lower half. Rounding to even
  //           loses which way a tie went, so that bit is kept as the sign of the second moment.
  Tensor master;
  Moment first;
  Moment second;
};

// int64 counters on the gradient's device, which add up over tensors and ranks.
struct GradientTally {
  Tensor squares;  // [exact_sum::kBins]
  Tensor zeros;    // [1], padding included
};

struct OptimizerKernels {
  // Adds the fp32 terms to bins[exact_sum::kBins]. There may be any number of terms.
  void (*add_exactly)(const Tensor& terms, const Tensor& bins);

  // The first pass over an fp32 gradient.
  void (*measure)(const Tensor& gradient, const GradientTally& tally);
  // The second: scales the gradient, and updates moments, master and weights.
  void (*update)(const Tensor& gradient, const AdamWStep& step, const AdamWState& state);
  // Writes to `weights` the bits that update() would give state.weights, and changes nothing else.
  void (*preview)(const Tensor& gradient, const AdamWStep& step, const AdamWState& state,
                  const Tensor& weights);

  // Between a state and its masters as plain fp32. Storing leaves the moments' values as they are.
  void (*store_master)(const Tensor& master, const AdamWState& state);
  void (*load_master)(const AdamWState& state, const Tensor& master);
};

const OptimizerKernels& reference_optimizer_kernels();
const OptimizerKernels& tuned_optimizer_kernels(at::Device device);

}  // namespace fullbore::kernels
