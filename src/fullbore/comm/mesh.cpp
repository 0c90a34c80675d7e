#include "fullbore/comm/mesh.h"

#include <numeric>

#include "fullbore/base/error.h"

namespace fullbore {
namespace {

std::vector<int> consecutive(int first, int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

}  // namespace

Mesh::Mesh(World world, int pp, int dp) : world_(std::move(world)), dp_(dp) {
  FULLBORE_REQUIRE(pp > 0 && dp > 0 && int64_t{pp} * dp == world_.size, "--pp ", pp, " and --dp ", dp,
                   " need ", int64_t{pp} * dp, " ranks, but the job has ", world_.size, ".");
}

Group Mesh::connect_all(const std::string& name) { return connect(name, consecutive(0, size())); }

Group Mesh::connect_replicas(const std::string& name) {
  return connect(name, consecutive(rank_at(pipeline_rank(), 0), dp_));
}

Group Mesh::connect_pipeline(const std::string& name, const std::vector<int>& pipeline_ranks) {
  std::vector<int> ranks = pipeline_ranks;
  for (int& rank : ranks) rank = rank_at(rank, replica());
  return connect(name, ranks);
}

Group Mesh::connect(const std::string& name, const std::vector<int>& ranks) {
  if (ranks.size() == 1) return {};
  return groups_.emplace_back(world_.connect(cat(name, ":", ranks.front(), "-", ranks.back()), ranks));
}

void Mesh::abort() const {
  for (const Group& group : groups_) group.abort();
}

}  // namespace fullbore
