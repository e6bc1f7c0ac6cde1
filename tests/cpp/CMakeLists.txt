find_package(GTest REQUIRED)
include(GoogleTest)

function(tercet_test_program name pattern)
  file(GLOB sources CONFIGURE_DEPENDS ${pattern})
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${TERCET_STRICT}>:-Werror>)
  target_link_libraries(${name} PRIVATE tercet::tercet GTest::gtest_main)
  # Tests ask for more threads than there may be cores, where spinning ones starve the others.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

tercet_test_program(tercet_tests *_test.cpp)
tercet_test_program(tercet_fuzz fuzz/*.cpp)
target_compile_definitions(tercet_fuzz PRIVATE TERCET_HEADERS="${PROJECT_SOURCE_DIR}/include/tercet")
target_compile_options(tercet_fuzz PRIVATE -Og) # it takes longer to optimise than to run

add_test(NAME Package.ServesAnotherProject
  COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR}
    -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
    -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/package
    -DGENERATOR=${CMAKE_GENERATOR}
    -DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCOMPILER=${CMAKE_CXX_COMPILER}
    -DVERSION=${PROJECT_VERSION}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
