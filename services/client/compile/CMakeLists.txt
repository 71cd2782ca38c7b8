target_sources(stoker_client PRIVATE
  builder.cpp
  bundle.cpp
  compiler.cpp
  cxx_command.cpp
  cxx_plan.cpp
  depfile.cpp
  diagnostics.cpp
  directives.cpp
  gcc_installation.cpp
  glsl_options.cpp
  glsl_plan.cpp
  header_closure.cpp
  installation.cpp
  job.cpp
  glsl_installation.cpp
  normal_path.cpp
  nvrtc_installation.cpp
  triton_installation.cpp
  job_message.cpp
  link_plan.cpp
  linker_view.cpp
  memo.cpp
  nvrtc_plan.cpp
  output_file.cpp
  plan.cpp
  pool_client.cpp
  real_compiler.cpp
  record.cpp
  run_log.cpp
  supervise.cpp
  temporary_directory.cpp
  triton_plan.cpp)

add_executable(stoker-c++ stoker_cxx.cpp)
target_link_libraries(stoker-c++ PRIVATE stoker_client)
install(TARGETS stoker-c++)
