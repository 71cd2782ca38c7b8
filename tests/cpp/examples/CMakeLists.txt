stoker_add_test(example_tests
  SOURCES four_daemons_test.cpp
  PROGRAMS four_daemons stoker-cache stoker-compile stoker-stager stoker-agent)
