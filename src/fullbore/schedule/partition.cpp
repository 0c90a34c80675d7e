#include "fullbore/schedule/partition.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "fullbore/base/error.h"
#include "fullbore/schedule/dice.h"

namespace fullbore::schedule {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

// Stage s has the blocks from cuts[s] up to cuts[s + 1].
using Cuts = std::vector<int>;

// With several stages a rank the problem contains number partitioning, so it gets a local search.
class Cutter {
 public:
  Cutter(const std::vector<StageCost>& blocks, const std::vector<int>& rank_of_stage, int ranks)
      : rank_of_stage_(rank_of_stage), time_before_{0}, rank_time_(ranks), rank_blocks_(ranks) {
    for (const StageCost& block : blocks) time_before_.push_back(time_before_.back() + block.time.total());
    // Blocks that cost nothing are still worth spreading.
    if (time_before_.back() == 0) std::iota(time_before_.begin(), time_before_.end(), 0);
  }

  // The cuts with the least sum of squared stage times, among those that fill each rank's first stage.
  Cuts even_stages() const {
    std::vector<double> least(blocks() + 1,
                              kImpossible);  // For the stages so far, by their number of blocks.
    least[0] = 0;
    std::vector<std::vector<int>> first_block(stages(), std::vector<int>(blocks() + 1));
    std::vector<bool> has_block(rank_time_.size());
    for (int stage = 0; stage < stages(); ++stage) {
      const int fewest = has_block[rank_of_stage_[stage]] ? 0 : 1;
      has_block[rank_of_stage_[stage]] = true;
      for (int end = blocks(); end >= 0; --end) {
        double best = kImpossible;
        for (int begin = 0; begin <= end - fewest; ++begin) {
          const double sum = least[begin] + time(begin, end) * time(begin, end);
          if (sum >= best) continue;
          best = sum;
          first_block[stage][end] = begin;
        }
        least[end] = best;
      }
    }
    Cuts cuts(stages() + 1, blocks());
    for (int stage = stages() - 1; stage >= 0; --stage) cuts[stage] = first_block[stage][cuts[stage + 1]];
    return cuts;
  }

  // Takes random steps, and also those that do a little harm: a tolerance that shrinks to nothing.
  Cuts even_ranks(Cuts cuts) {
    const int steps = kStepsPerCut * std::min(stages() - 1, kMostCutsCounted);
    const double mean_block = time(0, blocks()) / blocks();
    Cuts best = cuts;
    Cuts trial;
    double cost = score(cuts);
    double best_cost = cost;
    for (int step = 0; step < steps; ++step) {
      trial = cuts;
      for (int shifts = 1 + dice_.below(2); shifts > 0; --shifts) shift(trial);
      const double left = 1 - static_cast<double>(step) / steps;
      const double trial_cost = score(trial);
      if (trial_cost > cost + mean_block * left * left * left * dice_.fraction() / stages()) continue;
      cuts.swap(trial);
      cost = trial_cost;
      if (cost < best_cost) best = cuts;
      best_cost = std::min(best_cost, cost);
    }
    return best;
  }

 private:
  static constexpr int kStepsPerCut = 3000;
  static constexpr int kMostCutsCounted = 64;
  // So small that evenness decides only among cuts whose busiest ranks are within about a percent.
  static constexpr double kWeightOfEvenness = 0.05;

  int blocks() const { return static_cast<int>(time_before_.size()) - 1; }
  int stages() const { return static_cast<int>(rank_of_stage_.size()); }
  double time(int begin, int end) const { return time_before_[end] - time_before_[begin]; }

  // Moves a run of neighbouring cuts, which hands blocks from the stage at one end to the stage at the other.
  void shift(Cuts& cuts) {
    const int first = 1 + dice_.below(stages() - 1);
    const int last = first + dice_.below(1 + dice_.below(stages() - first));
    const int distance = 1 + dice_.below(1 + dice_.below(1 + blocks() / stages()));
    const int by = dice_.below(2) == 0 ? distance : -distance;
    for (int cut = first; cut <= last; ++cut) cuts[cut] = std::clamp(cuts[cut] + by, 0, blocks());
    std::ranges::sort(cuts);
  }

  double score(const Cuts& cuts) {
    std::ranges::fill(rank_time_, 0);
    std::ranges::fill(rank_blocks_, 0);
    double stage_squares = 0;
    for (int stage = 0; stage < stages(); ++stage) {
      const double stage_time = time(cuts[stage], cuts[stage + 1]);
      stage_squares += stage_time * stage_time;
      rank_time_[rank_of_stage_[stage]] += stage_time;
      rank_blocks_[rank_of_stage_[stage]] += cuts[stage + 1] - cuts[stage];
    }
    if (std::ranges::min(rank_blocks_) == 0) return kImpossible;
    const double rank_squares =
        std::inner_product(rank_time_.begin(), rank_time_.end(), rank_time_.begin(), 0.0);
    const double unevenness = std::sqrt(stage_squares / stages()) +
                              std::sqrt(rank_squares / static_cast<double>(rank_time_.size()));
    return std::ranges::max(rank_time_) + kWeightOfEvenness * unevenness;
  }

  const std::vector<int>& rank_of_stage_;
  std::vector<double> time_before_;  // By block.
  std::vector<double> rank_time_;
  std::vector<int> rank_blocks_;
  Dice dice_;
};

void add(PassFigures& sum, const PassFigures& term) {
  sum.forward += term.forward;
  sum.input += term.input;
  sum.weight += term.weight;
}

}  // namespace

std::vector<int> cut_stages(const std::vector<StageCost>& blocks, const std::vector<int>& rank_of_stage) {
  FULLBORE_ASSERT(!rank_of_stage.empty(), "there are no stages to cut a model into");
  const int ranks = std::ranges::max(rank_of_stage) + 1;
  FULLBORE_REQUIRE(std::ssize(blocks) >= ranks, "a model of ", blocks.size(), " blocks cannot fill ", ranks,
                   " pipeline ranks: use at most ", blocks.size());
  Cutter cutter(blocks, rank_of_stage, ranks);
  const Cuts cuts = cutter.even_ranks(cutter.even_stages());
  std::vector<int> stage_of_block;
  for (int stage = 0; stage < std::ssize(rank_of_stage); ++stage)
    stage_of_block.resize(cuts[stage + 1], stage);
  return stage_of_block;
}

Costs stage_costs(const std::vector<StageCost>& blocks, const std::vector<int>& stage_of_block, int stages,
                  double latency) {
  FULLBORE_ASSERT(blocks.size() == stage_of_block.size(), "each block needs a stage");
  Costs costs{.stages = std::vector(stages, StageCost{.time = {}, .memory = {}}), .latency = latency};
  for (size_t block = 0; block < blocks.size(); ++block) {
    StageCost& stage = costs.stages.at(stage_of_block[block]);
    add(stage.time, blocks[block].time);
    add(stage.memory, blocks[block].memory);
  }
  return costs;
}

}  // namespace fullbore::schedule
