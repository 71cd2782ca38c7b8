stoker_add_test(cache_test
  SOURCES client_test.cpp samples.cpp
  PROGRAMS stoker-cache stoker)
