# What the supervisor and the executor both hold.
add_library(stoker_backends STATIC
  backends/backend.cpp
  backends/cpu_backend.cpp
  backends/cuda/devices.cpp
  backends/cuda/event_clock.cpp
  backends/cuda/graph_cache.cpp
  backends/cuda/kernel.cpp
  backends/cuda/stream.cpp
  backends/cuda_backend.cpp
  backends/native_call.cpp
  executor/control.cpp
  executor/torch_loader.cpp)
target_include_directories(stoker_backends PUBLIC include)
target_include_directories(stoker_backends PRIVATE ../services/client/include)
target_link_libraries(stoker_backends PUBLIC stoker_common stoker_device_base ${CMAKE_DL_LIBS})

add_library(stoker_agent STATIC
  agent_service.cpp
  allocator.cpp
  client_context.cpp
  device_catalog.cpp
  executor_pool.cpp
  executor_process.cpp
  executor_template.cpp
  fault_report.cpp
  held_model.cpp
  hold_queue.cpp
  kernel_store.cpp
  managed_device.cpp
  model_host.cpp
  model_requests.cpp
  published_store.cpp
  queue_proxy.cpp
  segment_copier.cpp
  supervisor.cpp
  watchdog.cpp)
target_link_libraries(stoker_agent PUBLIC stoker_backends stoker_host)

add_executable(stoker-executor
  executor/canary.cpp
  executor/confinement.cpp
  executor/forking.cpp
  executor/last_words.cpp
  executor/main.cpp
  executor/model_table.cpp
  executor/resource_table.cpp
  executor/scratch.cpp
  executor/stream_runner.cpp)
target_include_directories(stoker-executor PRIVATE ../services/client/include)
target_link_libraries(stoker-executor PRIVATE stoker_backends)

add_executable(stoker-agent main.cpp)
target_link_libraries(stoker-agent PRIVATE stoker_agent)
add_dependencies(stoker-agent stoker-executor)
add_subdirectory(torch)
add_subdirectory(vulkan)

install(TARGETS stoker-agent stoker-executor)
