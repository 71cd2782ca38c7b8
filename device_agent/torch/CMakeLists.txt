# Built only beside an installed PyTorch, whose own CMake package would need a CUDA toolkit.
set(plugin libexec/stoker/torch-runtime.so)
set(major 0)
set(minor 0)
find_package(Python 3.10 QUIET COMPONENTS Interpreter)
# While it builds, pip hides the environment's packages through PYTHONPATH, which -E ignores.
foreach(option -c -Ec)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" ${option}
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(found)
    break()
  endif()
endforeach()
set(STOKER_TORCH "" CACHE PATH "PyTorch's folder, if it is not that of the Python being built for")
if(STOKER_TORCH)
  set(found "${STOKER_TORCH}")
endif()

set(header "${found}/include/torch/headeronly/version.h")
if(found AND EXISTS "${header}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
  file(READ "${header}" text)
  string(REGEX MATCH "define TORCH_VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)"
         _ "${text}")
  set(major ${CMAKE_MATCH_1})
  set(minor ${CMAKE_MATCH_2})

  add_library(stoker_torch MODULE runtime.cpp)
  target_include_directories(stoker_torch PRIVATE
    "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/services/client/include")
  target_include_directories(stoker_torch SYSTEM PRIVATE "${found}/include")
  target_link_libraries(stoker_torch PRIVATE "${found}/lib/libtorch_cpu.so" "${found}/lib/libc10.so")
  # Each model's library asks for libtorch.so, which holds nothing, but would bring in a gigabyte of
  # CUDA's libraries. The plug-in answers to that name.
  target_link_options(stoker_torch PRIVATE -Wl,-soname,libtorch.so)
  get_filename_component(folder "${plugin}" DIRECTORY)
  set_target_properties(stoker_torch PROPERTIES
    PREFIX "" OUTPUT_NAME torch-runtime SKIP_BUILD_RPATH ON INSTALL_RPATH ""
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  add_dependencies(stoker-agent stoker_torch)
  if(SKBUILD)
    set(folder "${SKBUILD_DATA_DIR}/${folder}")
  endif()
  install(TARGETS stoker_torch LIBRARY DESTINATION "${folder}")
else()
  message(STATUS "PyTorch is not installed, so this agent will not run models")
endif()

set_source_files_properties(../executor/torch_loader.cpp TARGET_DIRECTORY stoker_backends PROPERTIES
  COMPILE_DEFINITIONS
  "STOKER_TORCH_PLUGIN=\"${plugin}\";STOKER_TORCH_MAJOR=${major}U;STOKER_TORCH_MINOR=${minor}U")
