# Each service's folder adds its sources with target_sources.
add_library(stoker_client STATIC connect.cpp home.cpp keys.cpp private_daemon.cpp)
target_include_directories(stoker_client PUBLIC include)
target_link_libraries(stoker_client
  PUBLIC stoker_rpc
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::isal PkgConfig::liblz4 PkgConfig::libzstd
          PkgConfig::sodium)

add_subdirectory(cache)
add_subdirectory(checkpoint)
add_subdirectory(compile)
add_subdirectory(device)
