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

execute_process(COMMAND ${SCRATCH}/build/pick_and_attend
  OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
if(NOT output STREQUAL "Tercet ${VERSION} gives 6 4 7 7\n")
  message(FATAL_ERROR "The example printed: ${output}")
endif()
