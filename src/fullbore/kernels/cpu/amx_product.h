#pragma once

#include "fullbore/kernels/kernels.h"

// Products of bf16 operands by the MKL inside libtorch. Our own product widens them to fp32, which is quicker
// than MKL everywhere but on Intel's matrix units (AMX). The choice rests on the CPU's features and never on
// a timing, so a machine gives the same bits in every run.
namespace fullbore::kernels::cpu {

// Whether this libtorch has that product. It then works on any CPU.
bool has_amx_product();
bool prefers_amx_product(const Tensor& a, const Tensor& b);

// As Kernels::matmul, for tensors that have been checked.
void amx_product(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out);

}  // namespace fullbore::kernels::cpu
