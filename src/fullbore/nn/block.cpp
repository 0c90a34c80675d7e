#include "fullbore/nn/block.h"

#include <unordered_set>

namespace fullbore::nn {

std::vector<Parameter*> parameters_of(const Model& model) {
  std::vector<Parameter*> parameters;
  std::unordered_set<Parameter*> seen;
  for (const auto& block : model) {
    for (const auto& parameter : block->parameters()) {
      if (seen.insert(parameter.get()).second) parameters.push_back(parameter.get());
    }
  }
  return parameters;
}

}  // namespace fullbore::nn
