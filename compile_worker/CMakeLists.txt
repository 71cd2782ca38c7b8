add_library(stoker_compile STATIC
  borrower.cpp
  gcc_toolchain.cpp
  glsl_toolchain.cpp
  input_store.cpp
  intake.cpp
  job_queue.cpp
  lender.cpp
  nvrtc_toolchain.cpp
  pool.cpp
  precompiled_headers.cpp
  sandbox.cpp
  scheduler.cpp
  service.cpp
  toolchain.cpp
  toolchain_kinds.cpp
  toolchains.cpp
  triton_toolchain.cpp
  worker.cpp
  workspace.cpp)
target_link_libraries(stoker_compile PUBLIC stoker_host)

add_executable(stoker-nvrtc stoker_nvrtc.cpp)
target_link_libraries(stoker-nvrtc PRIVATE stoker_client ${CMAKE_DL_LIBS})

add_executable(stoker-glsl stoker_glsl.cpp)
target_link_libraries(stoker-glsl PRIVATE stoker_client PkgConfig::glslang)
# glslang is built without the type information that this check of UBSan's needs.
target_compile_options(stoker-glsl PRIVATE -fno-sanitize=vptr)

add_executable(stoker-compile main.cpp)
target_link_libraries(stoker-compile PRIVATE stoker_compile)
add_dependencies(stoker-compile stoker-glsl stoker-nvrtc)

install(TARGETS stoker-compile stoker-glsl stoker-nvrtc)
