#include "fullbore/base/random.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

namespace fullbore {
namespace {

TEST(RandomKey, StartsAsSplitMix64Does) {
  EXPECT_EQ(RandomKey(0).bits(), 0xe220a8397b1dcdaf);
  EXPECT_EQ(RandomKey(1234567).bits(), 6457827717110365317U);
}

TEST(RandomKey, EachSeedFactAndOrderGivesAnotherKey) {
  constexpr uint64_t kCount = 24;
  std::set<uint64_t> seen;
  for (uint64_t seed = 0; seed < kCount; ++seed) {
    for (uint64_t first = 0; first < kCount; ++first) {
      const RandomKey key = RandomKey(seed).with(first);
      seen.insert(key.bits());
      for (uint64_t second = 0; second < kCount; ++second) seen.insert(key.with(second).bits());
    }
  }
  EXPECT_EQ(seen.size(), kCount * kCount * (kCount + 1));
}

TEST(RandomKey, NamesCountLetterByLetter) {
  const RandomKey key(7);
  EXPECT_EQ(key.with("layers.12").bits(), RandomKey(7).with("layers.12").bits());
  EXPECT_NE(key.with("layers.12").bits(), key.with("layers.21").bits());
  EXPECT_NE(key.with("layers.1").bits(), key.with("layers.11").bits());
}

TEST(RandomKey, TheNextFactFlipsEachBitHalfTheTime) {
  constexpr int kDraws = 10'000;
  std::array<int, 64> flips{};
  for (uint64_t fact = 0; fact < kDraws; ++fact) {
    const uint64_t changed = RandomKey(3).with(fact).bits() ^ RandomKey(3).with(fact + 1).bits();
    for (size_t bit = 0; bit < flips.size(); ++bit) flips[bit] += static_cast<int>(changed >> bit & 1);
  }
  for (const int count : flips) EXPECT_NEAR(count, kDraws / 2.0, 250);  // Five standard deviations.
}

}  // namespace
}  // namespace fullbore
