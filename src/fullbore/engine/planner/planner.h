#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fullbore/engine/planner/predictor.h"
#include "fullbore/engine/planner/space.h"

namespace fullbore::planner {

struct Plan {
  Json flags;  // To add to the settings.
  Prediction prediction;
  double tokens_per_second;
};

// How long a search may go on.
struct Effort {
  int64_t actions;  // See Predictor::effort().
  int64_t most_searched_passes;
};
inline constexpr Effort kThorough{.actions = 20'000'000, .most_searched_passes = 200};
inline constexpr Effort kQuick{.actions = 1'000'000, .most_searched_passes = 0};

// Finds the best ways to run a job. It measures nothing, so the same arguments give the same answers.
class Planner {
 public:
  // The settings are those of `fullbore train`. What they give is held, and the rest is the planner's to
  // choose.
  Planner(const Json& settings, const DecoderConfig& model, const Hardware& hardware, const Effort& effort);
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  // The model's size, the settings that all plans share, and the hardware.
  Json describe();

  // Of the settings with these flags, and the defaults of training for the rest.
  Plan predict(const Json& flags = Json::object());

  // The fastest plans that fit with room to spare, and of each family only one. If none does, the leanest,
  // provided that it fits at all.
  std::vector<Plan> fastest(size_t count);
  // The plan that takes the least memory, whether or not it fits. It throws if the settings allow none.
  Plan leanest();
  // For settings without a layout. The *plain* one is a single rank, or a replica for each rank of a
  // launcher. This finds a plan only if the plain one does not fit or is clearly slower.
  std::optional<Plan> choose();

 private:
  struct Candidate {
    Setup setup;
    Needs estimate;
  };

  bool fits(const Needs& needs, double memory) const;
  std::vector<Plan> fastest(size_t count, double memory, double seconds);
  std::optional<Plan> fastest_of(const Family& family, double memory, double seconds);
  // None where training would refuse it.
  std::optional<Plan> try_predict(const Json& flags);

  Effort effort_;
  Predictor predictor_;
  Space space_;
  std::optional<std::string> first_refusal_;
};

Json to_json(const Plan& plan);

}  // namespace fullbore::planner
