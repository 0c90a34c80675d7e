cmake_minimum_required(VERSION 3.22)
project(own_block LANGUAGES CXX)

find_package(Fullbore 0.1 REQUIRED)
add_executable(own_block own_block.cpp)
target_link_libraries(own_block PRIVATE fullbore::fullbore)
