# The two GPU backends.

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "Tercet needs nvcc 12.8 or later, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Name another in CUDACXX, or set TERCET_CUDA=OFF for the CPU "
    "backend alone.")
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2) # such as Debian 12's, which does not know that nvcc has C++20
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit REQUIRED)
set(TERCET_CUDA_ROOT "${CUDAToolkit_BIN_DIR}/.." CACHE INTERNAL "The toolkit, for clang-tidy")

target_link_libraries(tercet_internal INTERFACE CUDA::cudart_static)
target_compile_options(tercet_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;-Xfatbin=-compress-all>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TERCET_STRICT}>>:-Werror=all-warnings>")

# Machine code for Ampere, Ada and Hopper, and PTX for later cards.
tercet_part(cuda src/cuda/*.cu src/*/*.cu)
set_target_properties(tercet_cuda PROPERTIES CUDA_ARCHITECTURES "80-real;90")

tercet_part(sm90 src/*/sm90/*.cu)
target_compile_options(tercet_sm90 PRIVATE
  -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(TERCET_STRICT)
  set_target_properties(tercet_sm90 PROPERTIES
    CUDA_COMPILER_LAUNCHER "sh;${CMAKE_CURRENT_LIST_DIR}/fail-on-ptxas-notes.sh")
endif()
