target_sources(stoker_client PRIVATE
  archive.cpp
  condition.cpp
  inputs.cpp
  load.cpp
  npy.cpp
  polynomial.cpp
  program.cpp
  run.cpp
  weights.cpp
  wrapper.cpp
  zip_archive.cpp)
target_link_libraries(stoker_client PRIVATE PkgConfig::libzip)
