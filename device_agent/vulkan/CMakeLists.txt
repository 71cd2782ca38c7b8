# A plug-in like anyone's: it links nothing of Stoker's, and loads the Vulkan loader at run time.
find_path(STOKER_VULKAN_HEADERS vulkan/vulkan_core.h REQUIRED)
find_path(STOKER_SPIRV_HEADERS spirv/unified1/spirv.hpp REQUIRED)

# Apart, for the fuzzer.
set(spirv loop_guard.cpp reflection.cpp spirv_module.cpp)
add_library(stoker_spirv STATIC)
stoker_batch(stoker_spirv spirv ${spirv})
target_include_directories(stoker_spirv PUBLIC ../include "${STOKER_SPIRV_HEADERS}")

add_library(stoker_vulkan MODULE)
stoker_sources(stoker_vulkan . EXCEPT ${spirv})
target_include_directories(stoker_vulkan PRIVATE "${STOKER_VULKAN_HEADERS}")
target_link_libraries(stoker_vulkan PRIVATE stoker_spirv ${CMAKE_DL_LIBS})

# The agent looks here, from its own folder.
set(folder libexec/stoker/backends)
set_target_properties(stoker_vulkan PROPERTIES
  PREFIX "" OUTPUT_NAME vulkan LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
add_dependencies(stoker-agent stoker_vulkan)
if(SKBUILD)
  set(folder "${SKBUILD_DATA_DIR}/${folder}")
endif()
install(TARGETS stoker_vulkan LIBRARY DESTINATION "${folder}")
