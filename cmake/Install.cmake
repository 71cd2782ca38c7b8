# What find_package(Stoker) finds. It is a component of its own, which a wheel leaves out.
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)

install(TARGETS stoker_shared EXPORT Stoker LIBRARY DESTINATION lib INCLUDES DESTINATION include)
# For a back-end plug-in, which needs only the header.
add_library(stoker_backend INTERFACE)
set_target_properties(stoker_backend PROPERTIES EXPORT_NAME backend)
install(TARGETS stoker_backend EXPORT Stoker INCLUDES DESTINATION include)
install(DIRECTORY common/include/ services/client/include/ device_agent/include/
  DESTINATION include)
install(EXPORT Stoker NAMESPACE Stoker:: FILE StokerTargets.cmake DESTINATION lib/cmake/Stoker)
write_basic_package_version_file(StokerConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/StokerConfig.cmake "${PROJECT_BINARY_DIR}/StokerConfigVersion.cmake"
  DESTINATION lib/cmake/Stoker)
