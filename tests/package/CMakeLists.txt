# Installs this build, and builds and runs the example as its user would.
set(example ${PROJECT_SOURCE_DIR}/examples/cpp)
configure_file(check.cmake.in check.cmake @ONLY)
add_test(NAME package COMMAND ${CMAKE_COMMAND} -P check.cmake)

# Never built. It puts the example among the compile commands, where clang-tidy finds it.
add_library(example_to_lint OBJECT EXCLUDE_FROM_ALL ${example}/own_block.cpp)
target_link_libraries(example_to_lint PRIVATE fullbore_engine)

add_test(NAME cuda_choice COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/cuda_choice.cmake)
