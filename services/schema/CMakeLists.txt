file(GLOB schemas CONFIGURE_DEPENDS *.capnp)
capnp_generate_cpp(sources headers ${schemas})
add_library(stoker_schema STATIC ${sources})
target_link_libraries(stoker_schema PUBLIC CapnProto::capnp)
