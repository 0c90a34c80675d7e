#pragma once

#include <cstdint>
#include <vector>

#include "fullbore/nn/metric.h"
#include "fullbore/nn/pass.h"

namespace fullbore::nn {

// Gives each token its likeliest experts, by a softmax in fp32.
//
// The *balancing loss* of a sequence is E times the sum over the E experts of f times P, where f is the share
// of its tokens that choose the expert, and P is their mean probability for it. What follows its last target
// is padding, and does not count. A sequence weighs as much as it has targets, so that no division of the
// batch changes the step's mean.
struct Router {
  Parameter* weight = nullptr;  // [E, H]. Every tensor rank has all of it, and a term of its gradient.
  int64_t chosen = 1;           // K
  bool renormalizes = false;    // Whether a token's weights sum to one.
  double balance_loss = 0;      // The coefficient of the mean over the layers.
  int64_t layer = 0;            // Among those that have experts.
  int64_t layers = 1;

  int64_t experts() const { return weight->shape()[0]; }
  // What its backward reports.
  std::vector<Metric> metrics() const;
};

struct Routing {
  Tensor choices;  // [tokens, K] in int64
  Tensor weights;  // [tokens, K] in fp32, differentiable
};

// Of x[B, S, H], within a parallel region.
Routing route(const Pass& pass, const Tensor& x, const Router& router);

}  // namespace fullbore::nn
