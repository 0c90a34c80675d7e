#pragma once

#include <pybind11/pybind11.h>

// The parts of the module fullbore._native.
namespace fullbore::bindings {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_blocks(pybind11::module_& module);  // The engine under fullbore.Engine, whose blocks call Python.
void bind_optimizer(pybind11::module_& module);
void bind_planner(pybind11::module_& module);

}  // namespace fullbore::bindings
