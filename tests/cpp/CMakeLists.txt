find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(tercet_tests ${sources})
target_include_directories(tercet_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(tercet_tests PRIVATE
  -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${TERCET_STRICT}>:-Werror>)
target_link_libraries(tercet_tests PRIVATE tercet::tercet GTest::gtest_main)
gtest_discover_tests(tercet_tests DISCOVERY_MODE PRE_TEST)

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
