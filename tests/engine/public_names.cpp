// What docs/cpp.md promises and examples/cpp does not use. If this stops compiling, so do users' programs.
#include <concepts>

#include "fullbore/fullbore.h"

namespace fullbore {

static_assert(std::derived_from<UserError, std::exception> && std::derived_from<RunError, std::exception> &&
              std::derived_from<InternalError, std::exception>);

static_assert(requires(Engine engine, Parameter parameter, World world, nn::Operation operation) {
  EngineOptions{.layout = {.pp = 2, .dp = 2},
                .microbatches = 4,
                .schedule = {.kind = "zb-v"},
                .adamw = {.beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8, .weight_decay = 0},
                .clip = 1,
                .seed = 7};
  ParameterSpec{.name = "w", .shape = {2, 2}, .initializer = {.mean = 1, .deviation = 0}, .decays = false};
  { engine.state().gather(parameter) } -> std::same_as<at::Tensor>;
  { engine.step(Batch{}).skipped } -> std::convertible_to<bool>;
  { operation.finish(nn::Tensors{}, std::identity{}) } -> std::same_as<nn::Tensors>;
  { world.size } -> std::convertible_to<int>;
});

}  // namespace fullbore
