add_library(stoker_client STATIC)
stoker_sources(stoker_client cache checkpoint compile device job model)
target_link_libraries(stoker_client
  PUBLIC stoker_stack
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::libzip)

# What is installed for C++ clients: one shared library, so that they need no -dev package.
set_target_properties(stoker_client stoker_contracts stoker_common PROPERTIES
  CXX_VISIBILITY_PRESET default)
add_library(stoker_shared SHARED "${PROJECT_BINARY_DIR}/common/version.h")
add_library(Stoker::client ALIAS stoker_shared)
set_target_properties(stoker_shared PROPERTIES
  OUTPUT_NAME stoker EXPORT_NAME client LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_libraries(stoker_shared PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,stoker_client>")
target_link_options(stoker_shared PRIVATE
  "-Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_property(TARGET stoker_shared PROPERTY LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_compile_features(stoker_shared PUBLIC cxx_std_20)
foreach(folder common services/client device_agent)
  target_include_directories(stoker_shared INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/${folder}/include>")
endforeach()
