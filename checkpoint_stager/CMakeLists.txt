add_library(stoker_stager STATIC
  attempt.cpp claim.cpp commit.cpp dcp_metadata.cpp image.cpp instruments.cpp lanes.cpp lending.cpp
  notices.cpp part_writer.cpp retention.cpp slot_memory.cpp slot_pool.cpp slot_ring.cpp
  stager_service.cpp trainer.cpp)
target_link_libraries(stoker_stager PUBLIC stoker_host)

add_executable(stoker-stager main.cpp)
target_link_libraries(stoker-stager PRIVATE stoker_stager)
install(TARGETS stoker-stager)
