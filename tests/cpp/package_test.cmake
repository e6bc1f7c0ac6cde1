# Installs the package, then builds and runs the example against that copy alone.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
# "Unspecified" is CMake's default component: everything but the Python binding.
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${SCRATCH}/prefix --component Unspecified)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${SCRATCH}/build -G ${GENERATOR}
  -DCMAKE_MAKE_PROGRAM=${MAKE_PROGRAM} -DCMAKE_CXX_COMPILER=${COMPILER}
  -DCMAKE_PREFIX_PATH=${SCRATCH}/prefix)
run(${CMAKE_COMMAND} --build ${SCRATCH}/build)

# Even with the GPU backends, a program needs neither Python nor CUDA's toolkit or driver to start.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${SCRATCH}/build/pick_and_attend
  RESOLVED_DEPENDENCIES_VAR libraries)
list(FILTER libraries EXCLUDE REGEX "/(ld-[^/]*|lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|g?omp))\\.so")
cmake_path(IS_PREFIX SCRATCH "${libraries}" NORMALIZE is_installed_copy)
if(NOT is_installed_copy OR NOT libraries MATCHES "^[^;]*/libtercet\\.so[.0-9]*$")
  message(FATAL_ERROR "Beside the compiler's libraries, the example loads: ${libraries}")
endif()

execute_process(COMMAND ${SCRATCH}/build/pick_and_attend
  OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
if(NOT output STREQUAL "Tercet ${VERSION} gives 6 4 7 7\n")
  message(FATAL_ERROR "The example printed: ${output}")
endif()
