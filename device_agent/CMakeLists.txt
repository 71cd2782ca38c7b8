# What the supervisor and the executor both hold.
set(both executor/control.cpp executor/onnx_loader.cpp executor/torch_loader.cpp)
add_library(stoker_backends STATIC ${both})
stoker_sources(stoker_backends backends backends/cpu backends/cuda)
target_include_directories(stoker_backends PUBLIC include)
target_include_directories(stoker_backends PRIVATE ../services/client/include)
target_link_libraries(stoker_backends PUBLIC stoker_common stoker_device_base ${CMAKE_DL_LIBS})

add_library(stoker_agent STATIC)
stoker_sources(stoker_agent . memory models remote requests supervisor)
target_link_libraries(stoker_agent PUBLIC stoker_backends stoker_host)

add_executable(stoker-executor executor/main.cpp)
stoker_sources(stoker-executor executor EXCEPT ${both})
target_include_directories(stoker-executor PRIVATE ../services/client/include)
target_link_libraries(stoker-executor PRIVATE stoker_backends PkgConfig::libseccomp)

add_executable(stoker-agent main.cpp)
target_link_libraries(stoker-agent PRIVATE stoker_agent)
add_dependencies(stoker-agent stoker-executor)
add_subdirectory(onnx)
add_subdirectory(torch)
add_subdirectory(vulkan)

stoker_link_only_what_is_used(stoker-agent)
install(TARGETS stoker-agent stoker-executor)
