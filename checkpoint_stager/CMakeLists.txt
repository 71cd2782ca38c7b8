add_library(stoker_stager STATIC)
stoker_sources(stoker_stager . handover memory peer save session sharing storage)
target_link_libraries(stoker_stager PUBLIC stoker_host PRIVATE PkgConfig::systemd)

add_executable(stoker-stager main.cpp)
target_link_libraries(stoker-stager PRIVATE stoker_stager)
install(TARGETS stoker-stager)
