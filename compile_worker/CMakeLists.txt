add_library(stoker_compile STATIC)
stoker_sources(stoker_compile . queue remote sandbox toolchains)
target_link_libraries(stoker_compile PUBLIC stoker_client stoker_host)

add_executable(stoker-nvrtc toolchains/programs/stoker_nvrtc.cpp)
target_link_libraries(stoker-nvrtc PRIVATE stoker_contracts ${CMAKE_DL_LIBS})

add_executable(stoker-glsl toolchains/programs/stoker_glsl.cpp)
target_link_libraries(stoker-glsl PRIVATE stoker_contracts PkgConfig::glslang)
# glslang is built without the type information that this check of UBSan's needs.
target_compile_options(stoker-glsl PRIVATE -fno-sanitize=vptr)

add_executable(stoker-compile main.cpp)
target_link_libraries(stoker-compile PRIVATE stoker_compile)
add_dependencies(stoker-compile stoker-glsl stoker-nvrtc)

stoker_link_only_what_is_used(stoker-compile stoker-glsl stoker-nvrtc)
install(TARGETS stoker-compile stoker-glsl stoker-nvrtc)
