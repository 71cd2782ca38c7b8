foreach(name four_daemons run_model)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE stoker_client)
endforeach()
