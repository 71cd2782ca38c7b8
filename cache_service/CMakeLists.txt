add_library(stoker_cache_service STATIC)
stoker_sources(stoker_cache_service . leases requests store tiers)
target_link_libraries(stoker_cache_service PUBLIC stoker_host
  PRIVATE PkgConfig::isal RocksDB::rocksdb-shared)

add_executable(stoker-cache main.cpp)
target_link_libraries(stoker-cache PRIVATE stoker_cache_service)
install(TARGETS stoker-cache)
