#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "fullbore/comm/group.h"
#include "fullbore/optim/adamw.h"
#include "fullbore/optim/plain_state.h"
#include "fullbore/params/store.h"

namespace fullbore {

// What a rank knows of the parameters, in terms of logical tensors, for use between steps.
class State {
 public:
  State(ParameterStore& parameters, AdamW& optimizer, Group everyone, at::ScalarType dtype);

  // Starts from these weights, with no history. It asks only for those that this rank has a part of.
  void load(const ParameterValues& weights);

  // To save, all ranks together list each element once. To load, each lists all that it has state for.
  enum class Purpose : uint8_t { Save, Load };
  std::vector<Region> regions(Purpose purpose) const;
  PlainState read(const Region& region) const;
  // The moments are in the optimizer's type.
  void write(const Region& region, const PlainState& state);

  // Collective: a copy of the logical tensor, on the host of rank 0. The other ranks get none.
  enum class Part : uint8_t { Weight, Master, Gradient };
  at::Tensor gather(const Parameter& parameter, Part part = Part::Weight) const;

 private:
  struct Place {
    HeldUnit* held;
    const Piece* piece;
  };

  at::Tensor values_of(const Place& place, Part part) const;

  AdamW& optimizer_;
  Group everyone_;
  at::ScalarType dtype_;
  std::map<std::pair<std::string, int64_t>, Place> places_;  // By name and offset.
};

}  // namespace fullbore
