#include "kernels/emulated_teams.h"

#include <array>
#include <stdexcept>
#include <vector>

#include "fullbore/kernels/cuda/catalog.h"

namespace fullbore::kernels::cuda {
namespace {

thread_local bool reversed = false;

int64_t in_turn(int64_t turn, int64_t count) { return reversed ? count - 1 - turn : turn; }

// In halves, as launch.cu's shuffles do.
template <class T, class Combine>
T fold_warp(T* terms, const Combine& combine) {
  for (int half = kWarp / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) terms[i] = combine(terms[i], terms[i + half]);
  }
  return terms[0];
}

struct Loop {
  Grid grid;
  int64_t number;

  int64_t index() const { return number; }
  int64_t count() const { return grid.teams; }
  int lanes() const { return grid.lanes; }

  template <class Work>
  void each(const Work& work) const {
    for (int turn = 0; turn < lanes(); ++turn) work(static_cast<int>(in_turn(turn, lanes())));
  }

  template <class Work>
  auto keep(const Work& work) const {
    std::vector<decltype(work(0))> kept(lanes());
    each([&](int lane) { kept[lane] = work(lane); });
    return kept;
  }

  template <class T, class Combine, class Work>
  T reduce(T neutral, const Combine& combine, const Work& work) const {
    std::vector<T> terms = keep(work);
    std::array<T, kMostLanes / kWarp> of_warps;
    of_warps.fill(neutral);
    for (int warp = 0; warp < lanes() / kWarp; ++warp)
      of_warps[warp] = fold_warp(&terms[warp * kWarp], combine);
    return lanes() == kWarp ? of_warps[0] : fold_warp(of_warps.data(), combine);
  }

  void add(int64_t* counter, int64_t amount) const { *counter += amount; }
};

}  // namespace

InReverse::InReverse() { reversed = true; }
InReverse::~InReverse() { reversed = false; }

template <class Kernel>
void emulate(const Kernel& kernel) {
  static_assert(std::is_trivially_copyable_v<Kernel>, "A GPU gets a kernel's bytes");
  const Grid grid = kernel.grid();
  if (grid.teams < 0 || grid.lanes < kWarp || grid.lanes > kMostLanes || grid.lanes % kWarp != 0)
    throw std::logic_error("A GPU would refuse this grid");
  for (int64_t turn = 0; turn < grid.teams; ++turn) kernel(Loop{grid, in_turn(turn, grid.teams)});
}

#define FULLBORE_INSTANTIATE(...) template void emulate(const __VA_ARGS__&);
FULLBORE_FOR_EACH_CUDA_KERNEL(FULLBORE_INSTANTIATE)

}  // namespace fullbore::kernels::cuda
