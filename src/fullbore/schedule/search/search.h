#pragma once

#include "fullbore/schedule/program.h"
#include "fullbore/schedule/search/board.h"

namespace fullbore::schedule::search {

// The shortest program of F, I and W passes that it finds within the memory limit. Effort is counted in turns
// and never by the clock, so every rank gets the same program.
Program shortest_program(const Problem& problem);

}  // namespace fullbore::schedule::search
