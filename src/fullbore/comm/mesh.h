#pragma once

#include <string>
#include <vector>

#include "fullbore/comm/group.h"

namespace fullbore {

// The ranks of a job as a grid: `dp` *replicas* of a pipeline of `pp` *pipeline ranks*. The replicas of one
// pipeline rank are neighbours, since they exchange the most.
//
// Each call makes a new group, which belongs to one user and so to one thread.
class Mesh {
 public:
  Mesh(World world, int pp, int dp);

  int rank() const { return world_.rank; }
  int size() const { return world_.size; }
  int pipeline_rank() const { return world_.rank / dp_; }
  int replica() const { return world_.rank % dp_; }
  int rank_at(int pipeline_rank, int replica) const { return pipeline_rank * dp_ + replica; }

  Group connect_all(const std::string& name);
  Group connect_replicas(const std::string& name);
  // Some pipeline ranks of this replica, this one among them.
  Group connect_pipeline(const std::string& name, const std::vector<int>& pipeline_ranks);

  // Aborts every group made so far.
  void abort() const;

 private:
  Group connect(const std::string& name, const std::vector<int>& ranks);

  World world_;
  int dp_;
  std::vector<Group> groups_;
};

}  // namespace fullbore
