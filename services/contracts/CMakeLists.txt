# What an executor shares with the client. It links no RPC library, so that it starts at once.
set(device_base device/cuda_context.cpp device/cuda_driver.cpp device/launch_queue.cpp)
add_library(stoker_device_base STATIC ${device_base})
target_link_libraries(stoker_device_base PUBLIC stoker_common ${CMAKE_DL_LIBS})

add_library(stoker_contracts STATIC)
stoker_sources(stoker_contracts . cache checkpoint compile device job EXCEPT ${device_base})
target_include_directories(stoker_contracts PUBLIC ../client/include)
target_link_libraries(stoker_contracts
  PUBLIC stoker_device_base stoker_object_store stoker_rpc
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::isal PkgConfig::liblz4 PkgConfig::libzstd)
