#include "fullbore/engine/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "fullbore/base/error.h"
#include "fullbore/engine/settings.h"

namespace fullbore::planner {
namespace {

// The rest is for the prediction's error, and for what the allocator cannot use.
constexpr double kUsableMemory = 0.9;
// What a layout must gain to displace the plain one. Ranks take seconds to start.
constexpr double kLeastGain = 0.05;
constexpr double kLeastGainInSeconds = 0.05;
// Of a host's memory, which other programs use too, speed alone may claim this much.
constexpr double kMemoryForSpeed = 0.5;
constexpr size_t kLeanFamiliesTried = 8;

double seconds_of(const Plan& plan) { return plan.prediction.needs.seconds; }

}  // namespace

Planner::Planner(const Json& settings, const DecoderConfig& model, const Hardware& hardware,
                 const Effort& effort)
    : effort_(effort),
      predictor_(Settings(settings).decoder(model), hardware,
                 {.saves_checkpoints = settings.value("save_every", int64_t{0}) > 0,
                  .most_searched_passes = effort.most_searched_passes}),
      space_(settings, predictor_) {}

Json Planner::describe() {
  int64_t parameters = 0;
  for (const Parameter* parameter : nn::parameters_of(predictor_.model(1))) parameters += parameter->numel();
  return {{"parameters", parameters},
          {"seq_len", space_.base().seq_len},
          {"dtype", name_of(space_.base().options.dtype, dtype_names())},
          {"hardware", to_json(predictor_.hardware())}};
}

Plan Planner::predict(const Json& flags) {
  const Setup setup = space_.resolve(flags);
  Plan plan{.flags = space_.flags_of(setup), .prediction = predictor_.predict(setup)};
  plan.tokens_per_second =
      plan.flags["batch_size"].get<double>() * static_cast<double>(setup.seq_len) / seconds_of(plan);
  return plan;
}

std::optional<Plan> Planner::try_predict(const Json& flags) {
  try {
    return predict(flags);
  } catch (const UserError& error) {
    if (!first_refusal_) first_refusal_ = error.what();
    return std::nullopt;
  }
}

bool Planner::fits(const Needs& needs, double memory) const {
  return needs.memory <= memory && needs.tier_memory <= kUsableMemory * predictor_.hardware().tier_memory;
}

std::vector<Plan> Planner::fastest(size_t count) {
  return fastest(count, kUsableMemory * predictor_.hardware().memory, INFINITY);
}

// Families are simulated in the order of their estimates, until those can no longer beat what was found.
std::vector<Plan> Planner::fastest(size_t count, double memory, double seconds) {
  std::vector<std::pair<double, Family>> hopes;
  for (Family& family : space_.families()) {
    double least = INFINITY;
    space_.for_each_variant(family, [&](const Setup& setup) {
      const Needs estimate = predictor_.estimate(setup, family.character);
      if (fits(estimate, memory)) least = std::min(least, estimate.seconds);
    });
    hopes.emplace_back(least, std::move(family));
  }
  std::ranges::stable_sort(hopes, {}, &std::pair<double, Family>::first);

  std::vector<Plan> plans;
  const int64_t start = predictor_.effort();
  for (const auto& [hope, family] : hopes) {
    const int64_t allowed = effort_.actions * (plans.empty() ? 2 : 1);
    if (hope >= seconds || predictor_.effort() - start > allowed) break;
    std::optional<Plan> plan = fastest_of(family, memory, seconds);
    if (!plan) continue;
    const auto place = std::ranges::upper_bound(plans, seconds_of(*plan), {}, seconds_of);
    plans.insert(place, *std::move(plan));
    if (plans.size() > count) plans.pop_back();
    if (plans.size() == count) seconds = seconds_of(plans.back());
  }
  if (plans.empty() && std::isinf(seconds)) {
    // It may take the room that the others had to spare.
    if (Plan last_resort = leanest(); fits(last_resort.prediction.needs, predictor_.hardware().memory))
      return {std::move(last_resort)};
  }
  return plans;
}

// The estimates order the variants of one microbatch size well, so the first of them that fits is taken.
std::optional<Plan> Planner::fastest_of(const Family& family, double memory, double seconds) {
  std::vector<Candidate> candidates;
  space_.for_each_variant(family, [&](const Setup& setup) {
    const Needs estimate = predictor_.estimate(setup, family.character);
    if (fits(estimate, memory)) candidates.push_back({setup, estimate});
  });
  std::ranges::stable_sort(candidates, {}, [](const Candidate& candidate) {
    return std::pair(candidate.estimate.seconds, candidate.estimate.memory);
  });

  std::optional<Plan> best;
  std::set<int64_t> settled_sizes;
  std::map<std::tuple<int64_t, bool, bool>, double>
      shortfalls;  // Of the estimates, where activations are alike.
  for (const auto& [setup, estimate] : candidates) {
    if (estimate.seconds >= seconds) break;
    double& shortfall = shortfalls[{setup.micro_batch_size, setup.options.schedule.recompute,
                                    setup.options.offload.activations}];
    if (settled_sizes.contains(setup.micro_batch_size) || estimate.memory + shortfall > memory) continue;
    std::optional<Plan> plan = try_predict(space_.flags_of(setup));
    if (plan && !fits(plan->prediction.needs, memory)) {
      shortfall = plan->prediction.needs.memory - estimate.memory;
      continue;
    }
    settled_sizes.insert(setup.micro_batch_size);
    if (!plan || seconds_of(*plan) >= seconds) continue;
    seconds = seconds_of(*plan);
    best = std::move(plan);
  }
  return best;
}

Plan Planner::leanest() {
  // What does not fit the tier is no way out.
  const auto burden = [&](const Needs& needs) {
    return std::tuple(!fits(needs, INFINITY), needs.memory, needs.seconds);
  };
  const auto burden_of_estimate = [&](const Candidate& candidate) { return burden(candidate.estimate); };
  std::vector<Candidate> candidates;
  for (const Family& family : space_.families()) {
    std::optional<Candidate> least;
    space_.for_each_variant(family, [&](const Setup& setup) {
      const Needs estimate = predictor_.estimate(setup, family.character);
      if (!least || burden(estimate) < burden(least->estimate)) least = {setup, estimate};
    });
    if (least) candidates.push_back(*std::move(least));
  }
  std::ranges::stable_sort(candidates, {}, burden_of_estimate);

  std::vector<Plan> plans;
  for (const Candidate& candidate : candidates) {
    if (std::optional<Plan> plan = try_predict(space_.flags_of(candidate.setup)))
      plans.push_back(*std::move(plan));
    if (plans.size() == kLeanFamiliesTried) break;
  }
  FULLBORE_REQUIRE(!plans.empty(), first_refusal_.value_or(
                                       "No layout of these devices agrees with the flags that were given. "
                                       "--dp times --micro-batch-size must divide --batch-size."));
  return std::ranges::min(plans, {}, [&](const Plan& plan) { return burden(plan.prediction.needs); });
}

std::optional<Plan> Planner::choose() {
  const Hardware& hardware = predictor_.hardware();
  double memory = kUsableMemory * hardware.memory;
  double seconds = INFINITY;
  // With a launcher's ranks, another layout may suit a batch that so many replicas do not divide.
  const std::optional<Plan> plain = hardware.ranks ? try_predict({{"dp", *hardware.ranks}}) : predict();
  if (plain && fits(plain->prediction.needs, memory)) {
    seconds = std::min(seconds_of(*plain) * (1 - kLeastGain), seconds_of(*plain) - kLeastGainInSeconds);
    if (seconds <= 0) return std::nullopt;
    if (!hardware.gpus) memory = std::max(plain->prediction.needs.memory, kMemoryForSpeed * hardware.memory);
  }
  std::vector<Plan> better = fastest(1, memory, seconds);
  return better.empty() ? std::nullopt : std::optional(std::move(better.front()));
}

Json to_json(const Plan& plan) {
  const Needs& needs = plan.prediction.needs;
  return {{"flags", plan.flags},
          {"seconds", needs.seconds},
          {"tokens_per_second", plan.tokens_per_second},
          {"memory", needs.memory},
          {"tier_memory", needs.tier_memory},
          {"memory_by_rank", plan.prediction.memory_by_rank}};
}

}  // namespace fullbore::planner
