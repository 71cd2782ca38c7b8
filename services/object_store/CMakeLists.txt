add_library(stoker_object_store STATIC
  account.cpp
  aws_config.cpp
  object_store.cpp
  signature.cpp
  storage.cpp
  transport.cpp
  url.cpp)
target_link_libraries(stoker_object_store
  PUBLIC stoker_common
  PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::sodium pugixml::pugixml)
