#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/program.h"

namespace fullbore::schedule {

// What a search shortens. See Timeline.
enum class Objective : uint8_t { Makespan, Span };

struct Request {
  std::string kind;
  int ranks = 1;
  int microbatches = 1;
  int chunks = 0;              // Stages a rank. Zero is the kind's default.
  std::optional<Costs> costs;  // Of the stages that place_stages() gives. Unit costs by default.
  // A kind that searches stays within the limit, by default that of memory_of_1f1b(). Others are checked
  // against it.
  std::optional<double> memory_limit;
  Objective objective = Objective::Makespan;
};

std::vector<std::string_view> kinds();

// Whether the kind's program depends on costs, limit and objective.
bool searches(std::string_view kind);

// The rank of each stage.
std::vector<int> place_stages(const Request& request);

// A verified program, and the same one on every machine. Each stage takes the microbatches in order in each
// of its passes, and in every kind but nanopipe it also adds up their gradients in that order.
Program generate(const Request& request);

// The peak of 1F1B on the same model, but at least what one microbatch takes on all stages together, which is
// the same thing when the stages are alike. Every placement has a program within it.
double memory_of_1f1b(const Costs& costs, int ranks);

}  // namespace fullbore::schedule
