# Each service's folder adds its sources with target_sources.
add_library(stoker_client STATIC connect.cpp home.cpp keys.cpp private_daemon.cpp)
target_include_directories(stoker_client PUBLIC include)
target_link_libraries(stoker_client
  PUBLIC stoker_object_store stoker_rpc
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::isal PkgConfig::liblz4 PkgConfig::libzstd
          PkgConfig::sodium)

add_subdirectory(cache)
add_subdirectory(checkpoint)
add_subdirectory(compile)
add_subdirectory(device)
add_subdirectory(model)

# What is installed for C++ clients: one shared library, so that they need no -dev package.
set_target_properties(stoker_client stoker_common PROPERTIES CXX_VISIBILITY_PRESET default)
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
