add_library(stoker_stager STATIC
  stager_metrics.cpp stager_service.cpp work_queues.cpp
  session/nan_warnings.cpp session/rank_session.cpp session/restore_requests.cpp
  save/attempt.cpp save/attempt_table.cpp save/image.cpp save/part_stream.cpp save/save_messages.cpp
  save/staged_save.cpp save/storage_tasks.cpp save/storage_wait.cpp
  memory/slot_memory.cpp memory/slot_pool.cpp memory/slot_ring.cpp
  storage/claim.cpp storage/cleanup.cpp storage/commit.cpp storage/dcp_metadata.cpp
  storage/destination.cpp storage/held_lease.cpp storage/job_accounts.cpp storage/job_directory.cpp
  storage/notices.cpp storage/posix_store.cpp storage/s3_store.cpp storage/step_store.cpp
  peer/replica_holder.cpp peer/replica_sender.cpp
  handover/descriptor_store.cpp handover/final_flush.cpp handover/takeover.cpp)
target_link_libraries(stoker_stager PUBLIC stoker_host PRIVATE PkgConfig::systemd)

add_executable(stoker-stager main.cpp)
target_link_libraries(stoker-stager PRIVATE stoker_stager)
install(TARGETS stoker-stager)
