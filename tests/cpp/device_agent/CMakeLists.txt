# The CPU back end under another name, whose device can be unplugged; and one of a later ABI.
foreach(major 1 2)
  add_library(unpluggable_v${major} MODULE unpluggable_backend.cpp)
  target_compile_definitions(unpluggable_v${major} PRIVATE PLUGIN_ABI_MAJOR=${major})
  target_link_libraries(unpluggable_v${major} PRIVATE stoker_backends)
endforeach()

stoker_add_test(agent_tests
  SOURCES
    allocator_test.cpp
    busy_wait_test.cpp
    description_test.cpp
    supervisor_test.cpp
    syscall_filter_test.cpp
    "${PROJECT_SOURCE_DIR}/device_agent/executor/syscall_filter.cpp"
  LIBRARIES stoker_agent PkgConfig::libseccomp
  PROGRAMS stoker-agent stoker-cache unpluggable_v1 unpluggable_v2)
target_compile_definitions(agent_tests PRIVATE
  PLUGIN_V1="$<TARGET_FILE:unpluggable_v1>"
  PLUGIN_V2="$<TARGET_FILE:unpluggable_v2>")

# A program of its own, with its kernels beside it, since the GPU bundle takes it to another host.
foreach(kernels conformance_kernels.h conformance_kernels.comp)
  configure_file(${kernels} "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${kernels}" COPYONLY)
endforeach()
stoker_add_test(conformance_tests
  SOURCES conformance_test.cpp
  PROGRAMS stoker-agent stoker-cache stoker-compile cuda_double)
gtest_discover_tests(conformance_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  TEST_PREFIX "double." TEST_FILTER "*/cuda*"
  PROPERTIES
    ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/cuda-double"
    # Where NVRTC is, if there is no toolkit.
    ENVIRONMENT_MODIFICATION "VIRTUAL_ENV=set:${PROJECT_SOURCE_DIR}/.venv")
