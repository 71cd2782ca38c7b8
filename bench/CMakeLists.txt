# One program for each C++ file here.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE stoker_client)
endforeach()
target_link_libraries(bench_agent_launch PRIVATE cppzmq)
