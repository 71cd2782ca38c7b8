target_sources(stoker_client PRIVATE
  # The format, which the stager shares.
  contents.cpp crc32.cpp dtype.cpp file_names.cpp item.cpp manifest.cpp pickle_writer.cpp plan.cpp
  plan_wire.cpp steps.cpp tiling.cpp zip_writer.cpp
  # Saving.
  copy.cpp ledger.cpp save.cpp writer.cpp writer_options.cpp writer_session.cpp
  # Restoring.
  catalog.cpp part_reader.cpp peer_part.cpp safetensors.cpp snapshot.cpp
  checkpointer.cpp)
