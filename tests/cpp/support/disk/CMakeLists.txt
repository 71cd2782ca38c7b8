# A disk that fails any one change, and shows what a power cut before each would leave.
add_library(stoker_test_turns STATIC turn.cpp)
target_link_libraries(stoker_test_turns PUBLIC stoker_common)

add_library(stoker_test_disk STATIC simulated_disk.cpp synced_tree.cpp)
target_link_libraries(stoker_test_disk PUBLIC stoker_test_turns stoker_test_support)
