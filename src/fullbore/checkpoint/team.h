#pragma once

#include <exception>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "fullbore/comm/group.h"

namespace fullbore {

// Ranks that work with their disks and then compare notes. Meanwhile a thread on each keeps answering the
// others, so the group's timeout catches a rank that is dead or frozen, and not one whose disk is slow.
class Team {
 public:
  struct Outcome {
    std::vector<std::string> notes;  // What the work returned on each rank.
    std::exception_ptr error;        // What it threw on the first rank where it did.
  };

  Team() = default;  // Of one rank.
  // Nothing else may use the group.
  Team(Group group, at::Device device) : group_(std::move(group)), device_(device) {}

  int rank() const { return group_.rank(); }

  // Runs the work on the calling thread, and returns when all ranks have. It throws only if the group fails.
  Outcome attempt(const std::function<std::string()>& work) const;
  // The same, but it throws the outcome's error.
  std::vector<std::string> run(const std::function<std::string()>& work) const;

 private:
  Group group_;
  at::Device device_ = at::kCPU;
};

}  // namespace fullbore
