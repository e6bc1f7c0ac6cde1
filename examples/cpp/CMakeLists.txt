# Builds against an installed Tercet:
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/example
cmake_minimum_required(VERSION 3.25)
project(tercet_example LANGUAGES CXX)

find_package(tercet REQUIRED)

add_executable(pick_and_attend pick_and_attend.cpp)
target_link_libraries(pick_and_attend PRIVATE tercet::tercet)
