add_library(stoker_host STATIC command_line.cpp)
stoker_sources(stoker_host . EXCEPT command_line.cpp)
target_link_libraries(stoker_host
  PUBLIC stoker_stack prometheus-cpp::core
  PRIVATE civetweb::civetweb CLI11::CLI11 PkgConfig::systemd spdlog::spdlog
          tomlplusplus::tomlplusplus)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -Og)
