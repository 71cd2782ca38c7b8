add_executable(stoker main.cpp)
stoker_sources(stoker . checkpoints commands supervisor)
target_link_libraries(stoker PRIVATE stoker_client CLI11::CLI11 nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# Parsing flags is most of what these files compile, and none of it needs to be fast.
target_compile_options(stoker PRIVATE -Og)

add_executable(stoker-c++ cxx/main.cpp)
target_link_libraries(stoker-c++ PRIVATE stoker_client)

stoker_link_only_what_is_used(stoker-c++)
install(TARGETS stoker stoker-c++)
