# The Python binding again, with the GPU backends compiled for the CPU. See docs/emulator.md.

find_package(CUDAToolkit 12.8 REQUIRED) # for its headers
set(root ${PROJECT_SOURCE_DIR})

add_library(emulator_settings INTERFACE)
target_include_directories(emulator_settings INTERFACE twins .. ${root}/include ${root}/src)
target_include_directories(emulator_settings SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(emulator_settings INTERFACE TERCET_WITH_CUDA=1)
target_compile_options(emulator_settings INTERFACE
  -march=x86-64-v3 -fno-strict-aliasing -fno-omit-frame-pointer)

file(GLOB machine CONFIGURE_DEPENDS *.cpp)
add_library(emulator_machine OBJECT ${machine})
target_link_libraries(emulator_machine PRIVATE emulator_settings)
target_compile_options(emulator_machine PRIVATE
  -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${TERCET_STRICT}>:-Werror>)

add_library(emulator_device INTERFACE)
target_link_libraries(emulator_device INTERFACE emulator_settings)
target_compile_options(emulator_device INTERFACE -O1 -g1 -fsanitize=alignment -Wno-attributes)

file(GLOB kernels CONFIGURE_DEPENDS ${root}/src/*/*.cu ${root}/src/*/sm90/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulator_kernels OBJECT ${kernels})
target_link_libraries(emulator_kernels PRIVATE emulator_device)
target_precompile_headers(emulator_kernels PRIVATE prelude.h)
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-ftrivial-auto-var-init=pattern can_fill_locals)
if(can_fill_locals)
  target_compile_options(emulator_kernels PRIVATE -ftrivial-auto-var-init=pattern)
endif()

file(GLOB host CONFIGURE_DEPENDS
  ${root}/src/core/*.cpp ${root}/src/*/api.cpp ${root}/src/bindings/*.cpp)
add_library(tercet_emulated MODULE ${host})
target_link_libraries(tercet_emulated PRIVATE emulator_settings emulator_machine emulator_kernels
  $<TARGET_OBJECTS:tercet_cpu> OpenMP::OpenMP_CXX tvm_ffi::header)
add_dependencies(tercet_emulated tercet_cpu)
target_precompile_headers(tercet_emulated PRIVATE host_tensors.h <algorithm> <functional> <string>)
target_compile_definitions(tercet_emulated PRIVATE TERCET_VERSION="${PROJECT_VERSION}")
target_compile_options(tercet_emulated PRIVATE -O0)
target_link_options(tercet_emulated PRIVATE LINKER:-Bsymbolic)

# clang-tidy should see each source once, as it is built for use.
set_target_properties(emulator_kernels tercet_emulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

if(with_tests)
  find_package(GTest REQUIRED)
  add_executable(emulator_tests tests/machine_test.cpp)
  target_link_libraries(emulator_tests PRIVATE emulator_device emulator_machine GTest::gtest_main)
endif()
