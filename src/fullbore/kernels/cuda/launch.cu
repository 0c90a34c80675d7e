// The teams of team.h as threads of a GPU. No test without a GPU reaches this file, so it is kept small.

#include <cuda_runtime.h>

#include <array>
#include <bit>
#include <climits>

#include "fullbore/kernels/cuda/catalog.h"
#include "fullbore/kernels/cuda/launch.h"

namespace fullbore::kernels::cuda {
namespace {

// A team is a block, except that teams of one warp share one: a multiprocessor holds too few blocks.
constexpr int kWarpsInSharedBlock = 8;

template <class T>
struct Own {
  T value;

  FULLBORE_BODY T& operator[](int /*lane*/) { return value; }
  FULLBORE_BODY const T& operator[](int /*lane*/) const { return value; }
};

template <class T>
using Words = std::array<uint32_t, sizeof(T) / sizeof(uint32_t)>;

// Folds the warp in halves. `combine` commutes, so all lanes end with the same bits.
template <class T, class Combine>
FULLBORE_BODY T fold_warp(T value, const Combine& combine) {
  FULLBORE_UNROLL
  for (int half = kWarp / 2; half > 0; half /= 2) {
    auto words = std::bit_cast<Words<T>>(value);
    for (uint32_t& word : words) word = __shfl_xor_sync(0xffffffff, word, half);
    value = combine(value, std::bit_cast<T>(words));
  }
  return value;
}

struct Threads {
  int64_t teams;

  FULLBORE_BODY int64_t index() const { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
  FULLBORE_BODY int64_t count() const { return teams; }
  FULLBORE_BODY int lanes() const { return static_cast<int>(blockDim.x); }
  FULLBORE_BODY int lane() const { return static_cast<int>(threadIdx.x); }

  template <class Work>
  FULLBORE_BODY void each(const Work& work) const {
    work(lane());
  }

  template <class Work>
  FULLBORE_BODY auto keep(const Work& work) const {
    return Own<decltype(work(0))>{work(lane())};
  }

  template <class T, class Combine, class Work>
  FULLBORE_BODY T reduce(T neutral, const Combine& combine, const Work& work) const {
    const T of_warp = fold_warp<T>(work(lane()), combine);
    __syncwarp();  // A shuffle alone does not order the lanes' reads and writes.
    if (lanes() == kWarp) return of_warp;

    __shared__ Words<T> of_warps[kMostLanes / kWarp];
    const int place = lane() % kWarp;
    if (place == 0) of_warps[lane() / kWarp] = std::bit_cast<Words<T>>(of_warp);
    __syncthreads();
    const T term = place < lanes() / kWarp ? std::bit_cast<T>(of_warps[place]) : neutral;
    __syncthreads();  // The next reduction writes to the same place.
    return fold_warp(term, combine);
  }

  // In two's complement, an unsigned addition is also the signed one.
  FULLBORE_BODY void add(int64_t* counter, int64_t amount) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), static_cast<unsigned long long>(amount));
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kMostLanes) run(const Kernel kernel, const Threads team) {
  if (team.index() < team.count()) kernel(team);
}

const char* complaint(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

// Loading a kernel at its first launch may wait for the whole GPU, on which a receive may be waiting in turn.
const char* load_kernels() {
  cudaFuncAttributes attributes;
#define FULLBORE_LOAD(...) \
  if (const char* failure = complaint(cudaFuncGetAttributes(&attributes, run<__VA_ARGS__>))) return failure;
  FULLBORE_FOR_EACH_CUDA_KERNEL(FULLBORE_LOAD)
  return nullptr;
}

template <class Kernel>
const char* enqueue(const Kernel& kernel, void* stream) {
  const Grid grid = kernel.grid();
  if (grid.teams == 0) return nullptr;
  const dim3 block(grid.lanes, grid.lanes == kWarp ? kWarpsInSharedBlock : 1);
  const int64_t blocks = ceil_div(grid.teams, block.y);
  if (blocks > INT_MAX) return complaint(cudaErrorInvalidConfiguration);
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(blocks)),
                                  .blockDim = block,
                                  .stream = static_cast<cudaStream_t>(stream)};
  return complaint(cudaLaunchKernelEx(&config, run<Kernel>, kernel, Threads{grid.teams}));
}

#define FULLBORE_INSTANTIATE(...) template const char* enqueue(const __VA_ARGS__&, void*);
FULLBORE_FOR_EACH_CUDA_KERNEL(FULLBORE_INSTANTIATE)

}  // namespace fullbore::kernels::cuda
