#include "fullbore/schedule/generate.h"

#include <gtest/gtest.h>

#include "fullbore/schedule/csv.h"
#include "fullbore/schedule/partition.h"
#include "fullbore/schedule/passes.h"
#include "fullbore/schedule/simulate.h"
#include "fullbore/schedule/verify.h"

namespace fullbore::schedule {
namespace {

TEST(Generate, EveryKindSurvivesEveryPass) {
  for (const std::string_view kind : kinds()) {
    for (int ranks = 1; ranks <= 5; ++ranks) {
      const auto cut = cut_stages(std::vector<StageCost>(7), place_stages({std::string(kind), ranks}));
      for (int microbatches = 1; microbatches <= 3 * ranks + 2; ++microbatches) {
        SCOPED_TRACE(testing::Message() << kind << " " << ranks << " x " << microbatches);
        const Program program = generate({std::string(kind), ranks, microbatches});
        EXPECT_EQ(read_csv(write_csv(program), "file"), program);
        auto [opening, rest] =
            split_opening(add_transfers(add_reductions(add_recomputation(lower(program, cut)))));
        for (int rank = 0; rank < ranks; ++rank) {
          opening.actions[rank].insert(opening.actions[rank].end(), rest.actions[rank].begin(),
                                       rest.actions[rank].end());
        }
        verify(opening);
      }
    }
  }
}

TEST(Generate, ZbVHasNoBubble) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    EXPECT_EQ(simulate(generate({"zb-v", ranks, 2 * ranks}), unit_costs(2 * ranks)).span, 12 * ranks);
  }
}

}  // namespace
}  // namespace fullbore::schedule
