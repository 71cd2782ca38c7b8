# The CPU back end under another name, whose device can be unplugged; and one of a later ABI.
foreach(major 1 2)
  add_library(unpluggable_v${major} MODULE unpluggable_backend.cpp)
  target_compile_definitions(unpluggable_v${major} PRIVATE PLUGIN_ABI_MAJOR=${major})
  target_link_libraries(unpluggable_v${major} PRIVATE stoker_backends)
endforeach()

stoker_add_test(agent_tests
  SOURCES
    allocator_test.cpp
    conformance_test.cpp
    description_test.cpp
    supervisor_test.cpp
  LIBRARIES stoker_agent
  PROGRAMS stoker-agent stoker-cache unpluggable_v1 unpluggable_v2)
target_compile_definitions(agent_tests PRIVATE
  KERNELS_FILE="${CMAKE_CURRENT_SOURCE_DIR}/conformance_kernels.h"
  PLUGIN_V1="$<TARGET_FILE:unpluggable_v1>"
  PLUGIN_V2="$<TARGET_FILE:unpluggable_v2>")
