add_library(stoker_stack STATIC)
stoker_sources(stoker_stack .)
target_link_libraries(stoker_stack PUBLIC stoker_contracts)
