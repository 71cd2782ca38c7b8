capnp_generate_cpp(sources headers echo.capnp)
stoker_add_test(rpc_test SOURCES bad_request_test.cpp channel_test.cpp remote_test.cpp ${sources} LIBRARIES cppzmq)
