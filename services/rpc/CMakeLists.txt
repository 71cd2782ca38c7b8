add_library(stoker_rpc STATIC)
stoker_sources(stoker_rpc .)
target_link_libraries(stoker_rpc PUBLIC stoker_common stoker_schema PRIVATE cppzmq)
