# Objects, and not an archive, so that the stand-ins here are linked in place of the product's own.
set(executor "${PROJECT_SOURCE_DIR}/device_agent/executor")
# These are not batched, because each opens the namespace of the part that it fuzzes.
add_library(stoker_fuzz_targets OBJECT
  cache_targets.cpp call_script.cpp checkpoint_targets.cpp compile_targets.cpp config_targets.cpp
  daemon_targets.cpp inert_launcher.cpp object_store_targets.cpp ring_target.cpp target.cpp
  absent_torch.cpp model_targets.cpp vulkan_targets.cpp)
stoker_batch(stoker_fuzz_targets executor "${executor}/redzones.cpp" "${executor}/model_table.cpp"
  "${executor}/resource_table.cpp" "${executor}/model_heap.cpp" "${executor}/stream_runner.cpp"
  "${executor}/host_copies.cpp")
target_link_libraries(stoker_fuzz_targets PUBLIC
  stoker_agent stoker_cache_service stoker_compile stoker_spirv stoker_stager
  CapnProto::capnpc cppzmq PkgConfig::libzip PkgConfig::libzstd)

stoker_add_test(fuzz_replay_test SOURCES replay_test.cpp LIBRARIES stoker_fuzz_targets)
target_compile_definitions(fuzz_replay_test PRIVATE
  "STOKER_CORPUS=\"${CMAKE_CURRENT_SOURCE_DIR}/corpus\"")

if(STOKER_FUZZER)
  add_executable(stoker-fuzz fuzzer.cpp)
  target_link_libraries(stoker-fuzz PRIVATE stoker_fuzz_targets)
  target_link_options(stoker-fuzz PRIVATE -fsanitize=fuzzer)
endif()
