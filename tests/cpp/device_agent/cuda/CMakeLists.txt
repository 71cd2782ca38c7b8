add_library(cuda_double SHARED
  double/devices.cpp
  double/graphs.cpp
  double/memory.cpp
  double/modules.cpp
  double/streams.cpp
  double/twins.cpp)
target_include_directories(cuda_double PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(cuda_double PRIVATE Threads::Threads)
# Its kernels race and fault on purpose, as a GPU's would out of a sanitizer's sight.
target_compile_options(cuda_double PRIVATE -fno-sanitize=all)
set_target_properties(cuda_double PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cuda-double")

add_library(cuda_runtime_double SHARED
  runtime_double/calls.cpp
  runtime_double/devices.cpp
  runtime_double/graphs.cpp
  runtime_double/memory.cpp
  runtime_double/streams.cpp)
# It is preloaded into Python, which has no sanitizer.
target_compile_options(cuda_runtime_double PRIVATE -fno-sanitize=all)
set_target_properties(cuda_runtime_double PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cuda-runtime-double")

stoker_add_test(cuda_declaration_tests SOURCES declarations_test.cpp LIBRARIES ${CMAKE_DL_LIBS})
find_path(CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include NO_DEFAULT_PATH)
if(EXISTS "${CUDA_HEADERS}/../lib64/libcudart.so.13")
  target_include_directories(cuda_declaration_tests SYSTEM PRIVATE "${CUDA_HEADERS}")
  target_compile_definitions(cuda_declaration_tests PRIVATE
    TOOLKIT_STUB="${CUDA_HEADERS}/../lib64/stubs/libcuda.so")
endif()
