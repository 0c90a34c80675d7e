cmake_minimum_required(VERSION 3.22)
project(fullbore LANGUAGES CXX)

option(FULLBORE_PYTHON "Build the Python modules" ON)
option(FULLBORE_TESTS "Build the C++ tests" OFF)
option(FULLBORE_BENCHMARKS "Build the C++ benchmarks" OFF)
# Each file that includes torch pays seconds for its templates, precompiled or not.
option(FULLBORE_UNITY "Compile each folder that uses torch as one file" ON)
set(FULLBORE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

include(cmake/Compiler.cmake)
include(cmake/Torch.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(src/fullbore)
if(FULLBORE_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(NOT SKBUILD)  # A wheel holds only the Python package.
  include(cmake/Package.cmake)
endif()
if(FULLBORE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FULLBORE_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
