add_executable(bench_kernels kernels.cpp)
target_link_libraries(bench_kernels PRIVATE fullbore_kernels benchmark::benchmark)

add_executable(bench_emulation emulation.cpp)
target_link_libraries(bench_emulation PRIVATE fullbore_engine)
