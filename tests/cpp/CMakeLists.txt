find_package(GTest REQUIRED)
include(GoogleTest)

# Unoptimised, GoogleTest's macros compile in a third of the time.
add_compile_options(-O0)

add_library(stoker_test_support STATIC support/test_stack.cpp)
target_link_libraries(stoker_test_support PUBLIC stoker_client GTest::gtest)

# stoker_add_test(NAME SOURCES files... [LIBRARIES targets...] [PROGRAMS targets it runs...])
function(stoker_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES;PROGRAMS")
  add_executable(${name})
  stoker_batch(${name} ${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE stoker_test_support GTest::gtest_main ${test_LIBRARIES})
  if(test_PROGRAMS)
    add_dependencies(${name} ${test_PROGRAMS})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES ENVIRONMENT AWS_EC2_METADATA_DISABLED=true)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()
add_subdirectory(../fuzz ../fuzz)
