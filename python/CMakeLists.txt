find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(stoker_native NB_SUPPRESS_WARNINGS)
stoker_sources(stoker_native native)
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(stoker_native PROPERTIES OUTPUT_NAME _native)
target_link_libraries(stoker_native PRIVATE stoker_client)
# PyTorch brings its own copies of some of the same libraries.
target_link_options(stoker_native PRIVATE -Wl,--exclude-libs,ALL)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
if(SKBUILD)
  install(TARGETS stoker_native DESTINATION stoker)
  install(FILES stoker.pth DESTINATION .)
else()
  set(site "lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages")
  install(TARGETS stoker_native DESTINATION "${site}/stoker")
  install(FILES stoker.pth DESTINATION "${site}")
  install(DIRECTORY stoker DESTINATION "${site}" PATTERN __pycache__ EXCLUDE)
endif()

# For a host with another Python. scripts/gpu-bundle builds it.
nanobind_add_module(stoker_native_abi3 NB_SUPPRESS_WARNINGS
  BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION "${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
stoker_sources(stoker_native_abi3 native)
set_target_properties(stoker_native_abi3 PROPERTIES
  OUTPUT_NAME _native SUFFIX .abi3.so EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(stoker_native_abi3 PRIVATE stoker_client)
target_link_options(stoker_native_abi3 PRIVATE -Wl,--exclude-libs,ALL)
