cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tercet VERSION ${version} LANGUAGES CXX)

set(TERCET_CUDA AUTO CACHE STRING "Build the GPU backends: ON, OFF, or AUTO if nvcc is found")
set(TERCET_TESTS OFF CACHE STRING "Build the C++ tests: ON, OFF, or AUTO if GoogleTest is found")
set(TERCET_EMULATOR OFF CACHE STRING "Offer the GPU emulator: ON, OFF, or AUTO if it can be built")
set(TERCET_CPU_LEVEL x86-64-v3 CACHE STRING "The x86-64 level of the CPU backend")
option(TERCET_PYTHON "Build the Python binding" OFF)
option(TERCET_STRICT "Fail on warnings, register spills and serialised wgmma" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Dependencies.cmake)

# Settings for all of the project's own code.
add_library(tercet_internal INTERFACE)
target_include_directories(tercet_internal INTERFACE include src)
target_compile_definitions(tercet_internal INTERFACE TERCET_WITH_CUDA=$<BOOL:${with_cuda}>)
target_compile_options(tercet_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${TERCET_STRICT}>>:-Werror>")

# One object library per set of compiler flags.
set(parts)
function(tercet_part name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(tercet_${name} OBJECT ${sources})
  target_link_libraries(tercet_${name} PUBLIC tercet_internal)
  set(parts ${parts} tercet_${name} PARENT_SCOPE)
endfunction()

tercet_part(core src/core/*.cpp src/*/api.cpp)
target_compile_definitions(tercet_core PRIVATE TERCET_VERSION="${PROJECT_VERSION}")

tercet_part(cpu src/cpu/*.cpp src/*/cpu*.cpp)
target_link_libraries(tercet_cpu PUBLIC Eigen3::Eigen OpenMP::OpenMP_CXX)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(tercet_cpu PRIVATE -march=${TERCET_CPU_LEVEL})
  target_compile_definitions(tercet_core PRIVATE TERCET_CPU_LEVEL="${TERCET_CPU_LEVEL}")
endif()

if(with_cuda)
  include(cmake/Cuda.cmake)
endif()

# Where parts share an inline function, the linker keeps the first copy: the core's, which runs on
# any CPU.
function(tercet_link_parts target)
  target_link_libraries(${target} PRIVATE ${parts})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

add_library(tercet SHARED)
add_library(tercet::tercet ALIAS tercet)
tercet_link_parts(tercet)
# Operators are structs, to which a minor release may add fields: the API stays, the ABI does not.
set_target_properties(tercet PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(tercet PUBLIC cxx_std_20)
target_include_directories(tercet PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
include(cmake/Install.cmake)

if(TERCET_PYTHON)
  file(GLOB bindings CONFIGURE_DEPENDS src/bindings/*.cpp)
  add_library(tercet_python MODULE ${bindings})
  tercet_link_parts(tercet_python)
  # Its symbols come from the copy that `import tvm_ffi` has loaded.
  target_link_libraries(tercet_python PRIVATE tvm_ffi::header)
  install(TARGETS tercet_python LIBRARY DESTINATION tercet COMPONENT python)
endif()

if(with_emulator)
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
endif()

if(with_tests)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
