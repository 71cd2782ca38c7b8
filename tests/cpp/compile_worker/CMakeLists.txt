stoker_add_test(compile_test
  SOURCES build_queue_test.cpp compiler_test.cpp inputs_test.cpp parsing_test.cpp releases_test.cpp
  LIBRARIES stoker_compile ${CMAKE_DL_LIBS}
  PROGRAMS stoker-cache stoker-compile)
target_compile_definitions(compile_test PRIVATE
  "STOKER_RELEASES=\"${PROJECT_SOURCE_DIR}/tests/python/formats/releases\"")
