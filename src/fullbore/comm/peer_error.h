#pragma once

#include <string>
#include <string_view>

#include "fullbore/base/error.h"

namespace fullbore {

// A failure that one member of a group is to blame for. The parts are kept apart, so that a caller who knows
// the member's rank in the job can name that instead.
class PeerError : public RunError {
 public:
  PeerError(int member, const std::string& fate)
      : RunError(cat("rank ", member, " ", fate)), member_(member) {}

  int member() const { return member_; }

  // What it did, as in "has died".
  std::string_view fate() const { return std::string_view(what()).substr(cat("rank ", member_, " ").size()); }

 private:
  int member_;
};

}  // namespace fullbore
