add_library(stoker_common STATIC
  bytes.cpp
  catching.cpp
  clock.cpp
  digest.cpp
  event_loop.cpp
  fd.cpp
  file_system.cpp
  interrupt.cpp
  local_file_system.cpp
  local_launcher.cpp
  parallel.cpp
  process_watch.cpp
  quantity.cpp
  random.cpp
  resources.cpp
  result.cpp
  shared_memory.cpp
  subprocess.cpp
  sync_parents.cpp
  text.cpp
  thread_pool.cpp)
target_include_directories(stoker_common PUBLIC include "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
target_compile_features(stoker_common PUBLIC cxx_std_20)
target_link_libraries(stoker_common PUBLIC fmt::fmt Threads::Threads PRIVATE PkgConfig::sodium)
configure_file(version.h.in version.h)
