target_sources(stoker_client PRIVATE
  # The format and the policy, which the stager shares.
  contents.cpp control_files.cpp crc32.cpp dtype.cpp file_names.cpp item.cpp manifest.cpp nans.cpp
  pickle_writer.cpp plan.cpp step_policy.cpp steps.cpp tiling.cpp wire.cpp zip_writer.cpp
  # Saving.
  copy.cpp directory_view.cpp exit_status.cpp ledger.cpp part_sender.cpp save.cpp writer.cpp
  writer_options.cpp writer_session.cpp
  # Restoring.
  catalog.cpp listing_wire.cpp part_reader.cpp peer_part.cpp restore.cpp safetensors.cpp
  snapshot.cpp
  checkpointer.cpp)
