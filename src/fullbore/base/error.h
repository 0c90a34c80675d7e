#pragma once

#include <stdexcept>

#include "fullbore/base/text.h"

namespace fullbore {

// A mistake in the user's flags or files. The message names the cause and, where there is one, the fix.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Nobody's mistake: a lost peer, a full disk, a run that diverged.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A broken invariant: a bug in Fullbore, or in the program that calls it.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace fullbore

// Macros, so that the message is only formed on failure.
#define FULLBORE_REQUIRE(condition, ...)                                         \
  do {                                                                           \
    if (!(condition)) throw ::fullbore::UserError(::fullbore::cat(__VA_ARGS__)); \
  } while (false)

#define FULLBORE_ASSERT(condition, ...)                                                                  \
  do {                                                                                                   \
    if (!(condition))                                                                                    \
      throw ::fullbore::InternalError(::fullbore::cat(__VA_ARGS__, " (", __FILE__, ":", __LINE__, ")")); \
  } while (false)
