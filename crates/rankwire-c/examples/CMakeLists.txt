# cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(rankwire_examples C)
find_package(rankwire 0.1 REQUIRED)

add_executable(heat heat.c)
target_link_libraries(heat PRIVATE rankwire::rankwire m)

add_executable(heat_static EXCLUDE_FROM_ALL heat.c)
target_link_libraries(heat_static PRIVATE rankwire::static m)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  # rankwire.cuh needs 7.0 or later. The driver compiles this for newer cards.
  set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "The GPUs to compile for")
  enable_language(CUDA)
  add_executable(ring ring.cu)
  target_compile_features(ring PRIVATE cuda_std_17)
  target_link_libraries(ring PRIVATE rankwire::rankwire)
endif()
