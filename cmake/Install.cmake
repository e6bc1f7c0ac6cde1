# The C++ package: find_package(tercet) gives tercet::tercet.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tercet)
install(TARGETS tercet EXPORT tercet)
install(DIRECTORY include/tercet TYPE INCLUDE)
install(EXPORT tercet NAMESPACE tercet:: FILE tercetConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tercetConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tercetConfigVersion.cmake DESTINATION ${package_dir})
