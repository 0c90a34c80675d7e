#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fullbore/base/fields.h"
#include "fullbore/engine/planner/predictor.h"

namespace fullbore::planner {

// A layout with a schedule. Its *variants* differ in the microbatch size and in what saves memory: the stage
// of ZeRO, recomputation and offload.
struct Family {
  Layout layout;
  std::string schedule;
  Character character;
};

// The setups that are worth a look, of those that agree with the settings that were given.
class Space {
 public:
  // The predictor must outlive it.
  Space(Json settings, Predictor& predictor);

  // With all that is given, on one rank.
  const Setup& base() const { return base_; }

  std::vector<Family> families() const;
  void for_each_variant(const Family& family, const std::function<void(const Setup&)>& visit) const;

  // The settings that ask for a setup, beside those that were given.
  Json flags_of(const Setup& setup) const;
  // What training makes of the given settings with these added. It throws what training would.
  Setup resolve(const Json& flags) const;

 private:
  // The given value, or else these.
  std::vector<int> choices(const char* key, std::vector<int> otherwise) const;
  std::vector<int> rank_counts() const;
  std::vector<int> tensor_rank_counts(int ranks) const;
  std::vector<Layout> layouts(int ranks) const;
  std::vector<int> micro_batch_sizes(int dp) const;
  std::vector<Sharding> shardings(const Layout& layout) const;
  std::vector<Offload> offloads() const;
  int threads_of(const Layout& layout) const;

  Fields given_;
  Predictor& predictor_;
  int batch_size_;
  Setup base_;
};

}  // namespace fullbore::planner
