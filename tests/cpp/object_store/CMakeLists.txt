add_executable(upload-input upload_input.cpp)
target_link_libraries(upload-input PRIVATE stoker_object_store)
