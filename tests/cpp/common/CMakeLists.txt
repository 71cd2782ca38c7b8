stoker_add_test(common_test
  SOURCES file_system_test.cpp refusal_test.cpp subprocess_test.cpp values_test.cpp)
