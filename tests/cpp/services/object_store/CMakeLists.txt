stoker_add_test(object_store_test SOURCES account_test.cpp LIBRARIES stoker_object_store)

add_executable(upload-input upload_input.cpp)
target_link_libraries(upload-input PRIVATE stoker_object_store)
