add_library(stoker_cache_service STATIC
  client_memory.cpp
  database.cpp
  explainer.cpp
  job_requests.cpp
  lease_desk.cpp
  leases.cpp
  meters.cpp
  miss_log.cpp
  object_tier.cpp
  operator_requests.cpp
  read_through.cpp
  recent_uses.cpp
  records.cpp
  relocation.cpp
  rocksdb_memory.cpp
  salvage.cpp
  selection.cpp
  service.cpp
  store.cpp
  store_keeper.cpp
  tier.cpp
  tiers.cpp
  transaction.cpp
  upstream.cpp
  write_behind.cpp)
target_link_libraries(stoker_cache_service PUBLIC stoker_host
  PRIVATE PkgConfig::isal RocksDB::rocksdb-shared)

add_executable(stoker-cache main.cpp)
target_link_libraries(stoker-cache PRIVATE stoker_cache_service)
install(TARGETS stoker-cache)
