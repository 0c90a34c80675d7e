#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "fullbore/engine/planner/footprint.h"
#include "fullbore/engine/planner/hardware.h"
#include "fullbore/engine/planner/workload.h"

namespace fullbore::planner {

// What a step takes.
struct Needs {
  double seconds = 0;
  double memory = 0;       // Of the fullest GPU, or of the fullest host without any.
  double tier_memory = 0;  // Of the fullest host.
};

struct Prediction {
  Needs needs;
  std::vector<double> memory_by_rank;  // Of a pipeline.
};

// What a kind of schedule costs at best, as shares of what 1F1B does.
struct Character {
  double idle_time = 0;
  double activations = 0;
  double operands = 0;  // Those that wait for W, as a share of all that one microbatch has in the model.
};

// Says what the setups of one model take on some hardware.
class Predictor {
 public:
  struct Options {
    bool saves_checkpoints = false;
    // A longer step gets the published pattern that the search would start from.
    int64_t most_searched_passes = 0;
  };

  Predictor(DecoderConfig config, const Hardware& hardware, const Options& options);

  const DecoderConfig& config() const { return config_; }
  const Hardware& hardware() const { return hardware_; }
  // Of the first tensor rank, without weights. These three throw what training would.
  const nn::Model& model(int tensor_ranks);

  // In closed form, for stages that are all alike. It errs on the hopeful side.
  Needs estimate(const Setup& setup, const Character& character);
  // From the program that training would run.
  Prediction predict(const Setup& setup);

  // How much all predictions so far had to do, in actions. Unlike a clock, this is the same on every run.
  int64_t effort() const { return effort_; }

 private:
  const Workload& workload(const Setup& setup);
  Footprint standing(const Load& load, const Setup& setup) const;
  Stages stages(const Setup& setup);
  bool affords_search(const Setup& setup) const;
  Orders orders(const Setup& setup, const Stages& stages, const schedule::Costs& costs);

  DecoderConfig config_;
  Hardware hardware_;
  Options options_;
  std::map<int, nn::Model> models_;
  std::map<std::tuple<int, bool, int, int64_t>, Workload> workloads_;  // By tp, sp, ep and microbatch size.
  std::map<std::vector<int>, std::vector<int>> cuts_;  // The stage of each block, by the rank of each stage.
  int64_t effort_ = 0;
};

}  // namespace fullbore::planner
