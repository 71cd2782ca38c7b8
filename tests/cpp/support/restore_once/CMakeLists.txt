# The Python tests hold it to the same table of restores as the Python client.
add_executable(restore-once restore_once.cpp)
target_link_libraries(restore-once PRIVATE stoker_client nlohmann_json::nlohmann_json)
