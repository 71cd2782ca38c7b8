add_library(stoker_object_store STATIC)
stoker_sources(stoker_object_store .)
target_link_libraries(stoker_object_store
  PUBLIC stoker_common
  PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::sodium pugixml::pugixml)
