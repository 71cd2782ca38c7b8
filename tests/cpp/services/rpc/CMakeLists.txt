capnp_generate_cpp(sources headers echo.capnp)
stoker_add_test(rpc_test
  SOURCES bad_request_test.cpp channel_test.cpp remote_test.cpp rights_test.cpp
  LIBRARIES cppzmq CapnProto::capnpc
  PROGRAMS stoker-cache stoker-compile stoker-stager stoker-agent)
target_sources(rpc_test PRIVATE ${sources})
target_compile_definitions(rpc_test PRIVATE
  "STOKER_SCHEMAS=\"${PROJECT_SOURCE_DIR}/services/schema\""
  "STOKER_CAPNP_INCLUDES=\"${CAPNP_INCLUDE_DIRECTORY}\"")
