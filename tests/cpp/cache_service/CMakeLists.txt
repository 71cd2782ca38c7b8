# The real cache over a simulated disk.
add_executable(faulty-cache faulty_cache.cpp)
target_link_libraries(faulty-cache PRIVATE stoker_cache_service stoker_test_turns
  RocksDB::rocksdb-shared)
set_target_properties(faulty-cache PROPERTIES
  OUTPUT_NAME stoker-cache
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/faulty")

stoker_add_test(cache_test
  SOURCES
    breaker_test.cpp
    bundle_test.cpp
    client_test.cpp
    compression_test.cpp
    explainer_test.cpp
    faulty_volume.cpp
    lease_test.cpp
    power_cut_test.cpp
    repair_test.cpp
    samples.cpp
    store_test.cpp
  LIBRARIES stoker_cache_service stoker_test_disk RocksDB::rocksdb-shared
  PROGRAMS stoker-cache faulty-cache)
