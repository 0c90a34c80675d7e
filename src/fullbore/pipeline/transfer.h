#pragma once

#include "fullbore/nn/autograd.h"
#include "fullbore/pipeline/mailboxes.h"

// Differentiable send and receive. A message may hold any tensors; the gradients of those that need one
// travel back at the reversed address.
namespace fullbore::pipeline {

// Queues the tensors, and returns the root from which the sender's backward starts. That backward receives
// their gradients.
nn::Tensor send(Mailboxes& mailboxes, const Address& address, const nn::Tensors& tensors);

// The root alone, for tensors that were sent before and have been computed again.
nn::Tensor expect_gradients(Mailboxes& mailboxes, const Address& address, const nn::Tensors& tensors);

// Waits for the tensors. Their backward sends their gradients back.
nn::Tensors receive(Mailboxes& mailboxes, const Address& address);

// That backward alone, for tensors that were received before and have been kept.
nn::Tensors return_gradients(Mailboxes& mailboxes, const Address& address, nn::Tensors tensors);

// Completes the receiver's backward. The sender always waits for an answer, so where the backward never
// reached the received tensors, this tells it that there are no gradients.
void ensure_answer(Mailboxes& mailboxes, const Address& address);

}  // namespace fullbore::pipeline
