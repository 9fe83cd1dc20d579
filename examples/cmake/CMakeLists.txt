# Builds a generated folder as a library, and a self-test for it. docs/export.md has the commands.
cmake_minimum_required(VERSION 3.25)

set(NET_FOLDER "" CACHE PATH "A folder that `convgen build` wrote")
if(NOT EXISTS "${NET_FOLDER}/manifest.json")
  message(FATAL_ERROR "Pass -DNET_FOLDER=DIR/NAME, a folder that `convgen build` wrote")
endif()
file(READ "${NET_FOLDER}/manifest.json" manifest)
string(JSON name GET "${manifest}" program name)
string(JSON arch GET "${manifest}" program arch)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${NET_FOLDER}/manifest.json")

project(convgen_example LANGUAGES CXX CUDA)
find_package(CUDAToolkit REQUIRED)

# The part to copy into your own project.
add_library(net STATIC "${NET_FOLDER}/${name}.cu")
target_compile_features(net PRIVATE cuda_std_17)
target_link_libraries(net PUBLIC CUDA::cudart_static)
set_target_properties(net PROPERTIES POSITION_INDEPENDENT_CODE ON)
if(arch STREQUAL "sm_90")
  # Hopper's own instructions have no portable PTX.
  set_target_properties(net PROPERTIES CUDA_ARCHITECTURES 90a-real)
else()
  string(REPLACE "sm_" "" capability "${arch}")
  set_target_properties(net PROPERTIES CUDA_ARCHITECTURES ${capability})
endif()

add_executable(self_test self_test.cpp)
target_compile_features(self_test PRIVATE cxx_std_17)
target_compile_definitions(self_test PRIVATE NET=${name} NET_HEADER="${NET_FOLDER}/${name}.h")
# Each named size follows the batch. The self-test gives the typical values.
string(JSON count ERROR_VARIABLE has_no_sizes LENGTH "${manifest}" program sizes names)
set(sizes "")
if(NOT has_no_sizes)
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    string(JSON typical GET "${manifest}" program sizes names ${index} typical)
    string(APPEND sizes ",${typical}")
  endforeach()
endif()
target_compile_definitions(self_test PRIVATE "BATCH_AND_SIZES=batch${sizes}")
target_link_libraries(self_test PRIVATE net)

enable_testing()
add_test(NAME self_test COMMAND self_test "${NET_FOLDER}/self_test")
