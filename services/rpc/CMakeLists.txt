add_library(stoker_rpc STATIC
  access.cpp
  channel.cpp
  curve.cpp
  endpoint.cpp
  frame_socket.cpp
  link.cpp
  message.cpp
  server.cpp
  session_table.cpp
  side_socket.cpp)
target_link_libraries(stoker_rpc PUBLIC stoker_common stoker_schema PRIVATE cppzmq)
