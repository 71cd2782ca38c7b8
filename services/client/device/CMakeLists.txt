# What an executor shares with the client. It links no RPC library, so that it starts at once.
add_library(stoker_device_base STATIC cuda_context.cpp cuda_driver.cpp launch_queue.cpp)
target_link_libraries(stoker_device_base PUBLIC stoker_common ${CMAKE_DL_LIBS})
target_link_libraries(stoker_client PUBLIC stoker_device_base)

target_sources(stoker_client PRIVATE
  agent_session.cpp
  arena_plan.cpp
  checked_launch.cpp
  cuda_image.cpp
  cuda_memory_port.cpp
  data_type.cpp
  device.cpp
  device_memory.cpp
  elf_symbol.cpp
  graph.cpp
  host_memory_port.cpp
  kernel.cpp
  layout.cpp
  memory_port.cpp
  queue_relay.cpp
  remote_memory_port.cpp
  signature.cpp
  stream.cpp
  submitter.cpp
  tensor.cpp)
