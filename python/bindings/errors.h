#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

#include "fullbore/base/error.h"

namespace fullbore::bindings {

// Makes the module raise the classes of fullbore.errors.
inline void translate_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    const auto raise = [](const char* type, const char* message) {
      // A message may quote bytes of a damaged file.
      const auto text = pybind11::reinterpret_steal<pybind11::object>(
          PyUnicode_DecodeUTF8(message, static_cast<Py_ssize_t>(std::strlen(message)), "backslashreplace"));
      PyErr_SetObject(pybind11::module_::import("fullbore.errors").attr(type).ptr(), text.ptr());
    };
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const UserError& error) {
      raise("UserError", error.what());
    } catch (const RunError& error) {
      raise("RunError", error.what());
    }
  });
}

}  // namespace fullbore::bindings
