#pragma once

#include <pybind11/pybind11.h>

namespace fullbore::bindings {

// The engine under fullbore.Engine, whose blocks call Python. The module has its class Group already.
void bind_blocks(pybind11::module_& module);

}  // namespace fullbore::bindings
