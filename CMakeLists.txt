cmake_minimum_required(VERSION 3.25)
# The version is stated in pyproject.toml alone.
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
# Some of the packages below probe with the C compiler.
project(Stoker VERSION ${version} LANGUAGES C CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR
    "Stoker runs only on Linux on x86-64, and this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}")
endif()

option(STOKER_PYTHON "Build the Python package" ON)
option(STOKER_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Sources.cmake)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME programs)
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
endif()

add_subdirectory(common)
add_subdirectory(services)
add_subdirectory(cache_service)
add_subdirectory(compile_worker)
add_subdirectory(checkpoint_stager)
add_subdirectory(device_agent)

if(STOKER_PYTHON)
  add_subdirectory(python)
endif()
if(STOKER_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()

include(cmake/Install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Debian.cmake)
endif()
