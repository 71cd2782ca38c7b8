stoker_add_test(compile_test
  SOURCES build_queue_test.cpp compiler_test.cpp inputs_test.cpp parsing_test.cpp releases_test.cpp
  LIBRARIES stoker_compile ${CMAKE_DL_LIBS}
  PROGRAMS stoker-cache stoker-compile)
set_source_files_properties(releases_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "STOKER_RELEASES=\"${PROJECT_SOURCE_DIR}/tests/python/formats/releases\"")
