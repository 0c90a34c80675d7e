# Sets WITH_CUDA_KERNELS if they can be built. That takes a CUDA build of torch and an nvcc of the same major version:
# the driver that torch's user has may be too old for a later one.
file(STRINGS ${TORCH_ROOT}/version.py torch_cuda REGEX "^cuda")
string(REGEX MATCH "[0-9]+" torch_cuda "${torch_cuda}")
find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE
             HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
  string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" match "${nvcc_banner}")
  set(nvcc_version ${CMAKE_MATCH_1})
  set(nvcc_major ${CMAKE_MATCH_2})
endif()

if(NOT FULLBORE_CUDA)
  set(obstacle "FULLBORE_CUDA is off")
elseif(NOT torch_cuda)
  set(obstacle "this build of torch has no CUDA")
elseif(NOT nvcc)
  set(obstacle "there is no nvcc. Put it on the PATH, or name it in CUDACXX")
elseif(NOT nvcc_major EQUAL torch_cuda)
  set(obstacle "torch has CUDA ${torch_cuda}, and ${nvcc} has CUDA ${nvcc_version}. Name another nvcc in CUDACXX")
else()
  # nvcc may refuse a newer C++ compiler, or lack its static runtime. Neither must stop the rest of the build.
  file(CONFIGURE OUTPUT nvcc_trial.cu CONTENT "#include <bit>\n__global__ void trial() {}\nint main() {}\n")
  execute_process(COMMAND ${nvcc} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 nvcc_trial.cu -o nvcc_trial
                  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE nvcc_failed ERROR_VARIABLE nvcc_complaint)
  if(nvcc_failed)
    set(obstacle "${nvcc} does not work with ${CMAKE_CXX_COMPILER}:\n${nvcc_complaint}")
  endif()
endif()

if(DEFINED obstacle)
  if(FULLBORE_CUDA AND NOT FULLBORE_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "The CUDA kernels cannot be built: ${obstacle}.")
  endif()
  message(STATUS "Building without the CUDA kernels: ${obstacle}")
  return()
endif()

# Code for one generation runs on its later members, and the driver compiles the last for later generations.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  if(nvcc_version VERSION_LESS 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)
  endif()
endif()
set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2 on.
message(STATUS "Building the CUDA kernels with nvcc ${nvcc_version} for ${CMAKE_CUDA_ARCHITECTURES}")

# The static runtime needs no library of CUDA's until a GPU is used, so the result loads beside any build of torch.
find_library(cuda_runtime cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_CACHE REQUIRED)
set(WITH_CUDA_KERNELS ON)
