# The real stager over a file system that stalls, fails and crashes on request.
add_executable(faulty-stager faulty_stager.cpp)
target_link_libraries(faulty-stager PRIVATE stoker_stager stoker_test_turns)
set_target_properties(faulty-stager PROPERTIES
  OUTPUT_NAME stoker-stager
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/faulty")

stoker_add_test(checkpoint_test
  SOURCES job.cpp checkpointer_test.cpp committer_test.cpp crash_test.cpp directory_test.cpp
    format_test.cpp many_parts_test.cpp memory_test.cpp nans_test.cpp power_cut_test.cpp
    ranks_test.cpp read_error_test.cpp restart_test.cpp settled_steps_test.cpp
    sharing_test.cpp step_policy_test.cpp transitions_test.cpp
  LIBRARIES stoker_stager stoker_test_disk
  PROGRAMS stoker-stager faulty-stager)

# The Python tests exchange checkpoints with it.
add_executable(checkpoint-example "${PROJECT_SOURCE_DIR}/examples/checkpoint.cpp")
target_link_libraries(checkpoint-example PRIVATE stoker_client)

target_compile_definitions(checkpoint_test PRIVATE
  "STOKER_INTERNALS_PAGE=\"${PROJECT_SOURCE_DIR}/docs/checkpoints/internals.md\"")
