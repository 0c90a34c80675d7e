#include "fullbore/base/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

namespace fullbore {
namespace {

using Bins = std::array<int64_t, exact_sum::kBins>;
using Limits = std::numeric_limits<float>;

Bins bins_of(const std::vector<float>& terms) {
  Bins bins{};
  for (const float term : terms) exact_sum::add(bins, term);
  return bins;
}

double sum(const std::vector<float>& terms) { return exact_sum::total(bins_of(terms)); }

std::vector<float> terms_of_many_sizes(std::mt19937& random) {
  std::vector<float> terms(10'000);
  for (float& term : terms) {
    term = std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(random() % 60) - 30);
  }
  return terms;
}

TEST(ExactSum, OneTermComesBackAsItIs) {
  for (const float term :
       {0.F, 1.F, -0.1F, Limits::max(), Limits::lowest(), Limits::min(), Limits::denorm_min()}) {
    EXPECT_EQ(sum({term}), term);
  }
}

TEST(ExactSum, KeepsWhatFloatsWouldLose) {
  EXPECT_EQ(sum({1e30F, 1e-30F, -1e30F}), 1e-30F);
  EXPECT_EQ(sum({Limits::max(), Limits::max()}), 2.0 * Limits::max());
}

TEST(ExactSum, AgreesWithExtendedPrecision) {
  std::mt19937 random(1);
  const std::vector<float> terms = terms_of_many_sizes(random);
  const auto expected = static_cast<double>(std::accumulate(terms.begin(), terms.end(), 0.0L));
  EXPECT_NEAR(sum(terms), expected, 1e-14 * std::abs(expected));
}

TEST(ExactSum, NoOrderOrSplitChangesABit) {
  std::mt19937 random(2);
  std::vector<float> terms = terms_of_many_sizes(random);
  const double expected = sum(terms);
  for (int trial = 0; trial < 10; ++trial) {
    std::ranges::shuffle(terms, random);
    const auto cut = terms.begin() + static_cast<int>(random() % terms.size());
    Bins merged{};
    std::ranges::transform(bins_of({terms.begin(), cut}), bins_of({cut, terms.end()}), merged.begin(),
                           std::plus());
    EXPECT_EQ(exact_sum::total(merged), expected);
  }
}

TEST(ExactSum, ATermThatIsNotFiniteGivesNan) {
  EXPECT_TRUE(std::isnan(sum({1, Limits::quiet_NaN()})));
  EXPECT_TRUE(std::isnan(sum({Limits::infinity(), -Limits::infinity()})));
}

}  // namespace
}  // namespace fullbore
