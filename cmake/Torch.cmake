# Finds the libtorch inside Python's torch package. find_package(Torch) will not do: on a CUDA wheel it demands
# a CUDA toolkit, without which this library still builds.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.metadata as m; d = m.distribution('torch'); print(d.version, d.locate_file('torch'), sep=';')"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_facts)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Run `make build`, or install torch 2.11 or newer.")
endif()
list(GET torch_facts 0 TORCH_VERSION)
list(GET torch_facts 1 TORCH_ROOT)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Fullbore needs torch 2.11 or newer, and ${Python_EXECUTABLE} has ${TORCH_VERSION}.")
endif()
message(STATUS "Building against torch ${TORCH_VERSION}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)

find_package(Threads REQUIRED)
add_library(torch::torch INTERFACE IMPORTED)
target_include_directories(torch::torch INTERFACE ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_libraries(torch::torch INTERFACE ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so Threads::Threads)
# libtorch.so has no symbols of its own. It brings in the wheel's GPU libraries, which register their operators.
target_link_libraries(torch::torch INTERFACE "-Wl,--push-state,--no-as-needed,${TORCH_ROOT}/lib/libtorch.so,--pop-state")
