#pragma once

#include <string>
#include <vector>

#include "fullbore/comm/group.h"
#include "fullbore/comm/layout.h"

namespace fullbore {

// `count` numbers from `first` on.
std::vector<int> progression(int first, int count, int step = 1);

// A rank's position, and the groups along each axis of the layout.
//
// Each call makes a new group, which belongs to one user and so to one thread.
class Mesh : public Position {
 public:
  Mesh(World world, const Layout& layout);

  int size() const { return world_.size; }

  Group connect_all(const std::string& name);
  // The ranks that differ from this one along one axis alone. This one is among them.
  Group connect_pipeline(const std::string& name, const std::vector<int>& pipeline_ranks);
  Group connect_replicas(const std::string& name, const std::vector<int>& replicas);
  Group connect_tensor(const std::string& name, const std::vector<int>& tensor_ranks);

  // Aborts every group made so far.
  void abort() const;

 private:
  Group connect_along(const std::string& name, std::vector<int> places, int own_place, int stride);

  World world_;
  std::vector<Group> groups_;
};

}  // namespace fullbore
