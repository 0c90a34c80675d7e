#pragma once

#include "fullbore/schedule/draft.h"

// V schedules that trade some bubbles for memory (Qi et al., arXiv 2405.15362). Every microbatch follows one
// timetable, and the sooner that brings it back, the fewer are in flight.
namespace fullbore::schedule::patterns {

void v_half(Draft& draft);  // About half of 1F1B's memory.
void v_min(Draft& draft);   // About a third.

}  // namespace fullbore::schedule::patterns
