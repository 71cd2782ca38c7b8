# It declares what it needs of ONNX Runtime's C API and loads the library at run time, so building it
# needs neither.
add_library(stoker_onnx MODULE runtime.cpp)
target_include_directories(stoker_onnx PRIVATE "${PROJECT_SOURCE_DIR}"
  "${PROJECT_SOURCE_DIR}/common/include" "${PROJECT_SOURCE_DIR}/services/client/include")
target_link_libraries(stoker_onnx PRIVATE ${CMAKE_DL_LIBS})

# onnx_loader.cpp looks here, from the executor's own folder.
set(folder libexec/stoker)
set_target_properties(stoker_onnx PROPERTIES
  PREFIX "" OUTPUT_NAME onnx-runtime LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
add_dependencies(stoker-agent stoker_onnx)
if(SKBUILD)
  set(folder "${SKBUILD_DATA_DIR}/${folder}")
endif()
install(TARGETS stoker_onnx LIBRARY DESTINATION "${folder}")
