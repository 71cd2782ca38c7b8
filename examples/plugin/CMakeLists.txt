# A project of its own, which needs only an installed Stoker. See docs/backends.md.
cmake_minimum_required(VERSION 3.25)
project(DemoBackend C)
find_package(Stoker 0.1 REQUIRED)

add_library(demo MODULE backend.c)
target_link_libraries(demo PRIVATE Stoker::backend ${CMAKE_DL_LIBS})

# Here a vendor would run the device's own compiler.
add_library(demo_kernels MODULE kernels.c)
