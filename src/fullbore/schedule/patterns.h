#pragma once

#include "fullbore/schedule/draft.h"

// The schedules that follow a fixed rule. Each writes all ranks' passes into an empty draft.
namespace fullbore::schedule::patterns {

// One stage a rank.
void gpipe(Draft& draft);
void one_f_one_b(Draft& draft);
void zb_h1(Draft& draft);  // Qi et al., arXiv 2401.10241, as are zb_h2 and zb_v.
void zb_h2(Draft& draft);

// Stages dealt out in rounds: rank r of p holds r, p + r, 2p + r and so on.
void interleaved(Draft& draft);  // Narayanan et al., arXiv 2104.04473.
void nanopipe(Draft& draft);

// Stages in a V: rank r of p holds r on the way *down* and 2p - 1 - r on the way *up*.
void zb_v(Draft& draft);
void dualpipe_v(Draft& draft);  // DeepSeek's DualPipe, cut in half.

}  // namespace fullbore::schedule::patterns
