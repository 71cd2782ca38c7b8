target_sources(stoker_client PRIVATE
  admin.cpp
  breaker.cpp
  bundle.cpp
  client.cpp
  compression.cpp
  connection.cpp
  held_lease.cpp
  keys.cpp
  transfer.cpp
  transfer_buffer.cpp)
