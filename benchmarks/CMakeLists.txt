# bench_NAME is built from NAME.cpp.
function(fullbore_benchmark name layer)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cpp)
  add_executable(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE fullbore_${layer} ${ARGN})
  endif()
endfunction()

fullbore_benchmark(kernels kernels benchmark::benchmark)
