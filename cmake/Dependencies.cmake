# Finds the build's requirements, among Python's packages or on the system.
# Sets with_cuda, with_tests and with_emulator.

if(TERCET_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()

function(tercet_prefix_from_python)
  if(Python_Interpreter_FOUND)
    execute_process(COMMAND "${Python_EXECUTABLE}" -m ${ARGN}
      OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    cmake_path(CONVERT "${prefix}" TO_CMAKE_PATH_LIST prefix) # it may list several
    set(CMAKE_PREFIX_PATH ${CMAKE_PREFIX_PATH} ${prefix} PARENT_SCOPE)
  endif()
endfunction()

tercet_prefix_from_python(cmeel cmake)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)

if(TERCET_PYTHON)
  tercet_prefix_from_python(tvm_ffi.config --cmakedir)
  find_package(tvm_ffi CONFIG REQUIRED)
endif()

# NVIDIA's installers leave nvcc off PATH, where alone CMake would look.
if(NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(nvcc)
    set(ENV{CUDACXX} ${nvcc})
  endif()
endif()

if(TERCET_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(with_cuda ON)
  else()
    set(with_cuda OFF)
    unset(CMAKE_CUDA_COMPILER CACHE) # look again next time
    message(WARNING "nvcc was not found, so Tercet gets its CPU backend alone.")
  endif()
else()
  set(with_cuda ${TERCET_CUDA})
endif()

if(TERCET_TESTS STREQUAL "AUTO")
  find_package(GTest QUIET)
  set(with_tests ${GTest_FOUND})
else()
  set(with_tests ${TERCET_TESTS})
endif()

if(TERCET_EMULATOR STREQUAL "AUTO")
  if(with_cuda AND TERCET_PYTHON AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
    set(with_emulator ON)
  endif()
else()
  set(with_emulator ${TERCET_EMULATOR})
endif()
