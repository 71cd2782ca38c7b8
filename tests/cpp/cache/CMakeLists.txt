stoker_add_test(cache_test
  SOURCES
    breaker_test.cpp
    bundle_test.cpp
    client_test.cpp
    compression_test.cpp
    explainer_test.cpp
    faulty_volume.cpp
    lease_test.cpp
    repair_test.cpp
    samples.cpp
    store_test.cpp
  LIBRARIES stoker_cache_service RocksDB::rocksdb-shared
  PROGRAMS stoker-cache)
