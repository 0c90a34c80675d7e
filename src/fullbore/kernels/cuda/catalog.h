#pragma once

#include "fullbore/kernels/cuda/bodies/activation.h"
#include "fullbore/kernels/cuda/bodies/adamw.h"
#include "fullbore/kernels/cuda/bodies/loss.h"
#include "fullbore/kernels/cuda/bodies/norm.h"
#include "fullbore/kernels/cuda/bodies/rows.h"
#include "fullbore/kernels/cuda/bodies/sums.h"
#include "fullbore/kernels/cuda/bodies/tokens.h"

// Applies X to the type of every kernel. So the file that runs them need not see ATen, which takes nvcc
// longer than all of them do.

// clang-format off
#define FULLBORE_FOR_EACH_CUDA_KERNEL(X)              \
  X(AddExactly) X(Measure) X(LogSumExp)               \
  X(ConvertMasters<uint32_t>)                         \
  X(ConvertMasters<uint16_t>)                         \
  X(ConvertMasters<uint8_t>)                          \
  FULLBORE_CUDA_KERNELS_OF_TYPE(X, float)             \
  FULLBORE_CUDA_KERNELS_OF_TYPE(X, Bf16)              \
  FULLBORE_CUDA_KERNELS_OF_TYPE(X, Fp16)              \
  FULLBORE_CUDA_KERNELS_OF_MOMENTS(X, Fp32Moments)    \
  FULLBORE_CUDA_KERNELS_OF_MOMENTS(X, Bf16Moments)    \
  FULLBORE_CUDA_KERNELS_OF_MOMENTS(X, CodedMoments)

#define FULLBORE_CUDA_KERNELS_OF_TYPE(X, T)           \
  X(Normalize<T>) X(NormalizeBackward<T>)             \
  X(Activate<T>) X(ActivateBackward<T>)               \
  X(Rotate<T>) X(Drop<T>)                             \
  X(CrossEntropy<T>) X(SoftmaxGradient<T>)            \
  X(GatherRows<T>) X(AddRows<T>)                      \
  X(MixRows<T>) X(MixRowsBackward<T>)

#define FULLBORE_CUDA_KERNELS_OF_MOMENTS(X, Moments)  \
  X(AdamW<OwnMasters, Moments>)                       \
  X(AdamW<SharedMasters, Moments>)                    \
  X(AdamW<SeparateMasters<Bf16>, Moments>)            \
  X(AdamW<SeparateMasters<Fp16>, Moments>)
// clang-format on
