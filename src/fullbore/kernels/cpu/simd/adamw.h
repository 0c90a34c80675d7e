#pragma once

#include <cstdint>
#include <span>

#include "fullbore/base/exact_sum.h"
#include "fullbore/kernels/adamw_step.h"
#include "fullbore/kernels/cpu/simd/array.h"

// The kernels of optimizer_kernels.h, on one thread and a range of tiles.
namespace fullbore::kernels::cpu {

struct TileRange {
  int64_t begin;
  int64_t end;
};

enum class MomentType : uint8_t { Fp32, Bf16, Codes };

struct RawMoment {
  void* values = nullptr;
  float* scales = nullptr;
};

struct RawState {
  Array weights;
  float* master = nullptr;        // With a separate master.
  int16_t* remainders = nullptr;  // With a shared one.
  MomentType moments = MomentType::Fp32;
  RawMoment first;
  RawMoment second;
};

// Adds each tile's sum of squares to the bins, and returns the number of zeros.
int64_t measure_tiles(const float* gradient, TileRange tiles, std::span<int64_t, exact_sum::kBins> bins);

void update_tiles(const float* gradient, const AdamWStep& step, const RawState& state, TileRange tiles);
void preview_tiles(const float* gradient, const AdamWStep& step, const RawState& state, Array weights,
                   TileRange tiles);

void store_master_tiles(const float* master, const RawState& state, TileRange tiles);
void load_master_tiles(const RawState& state, float* master, TileRange tiles);

}  // namespace fullbore::kernels::cpu
