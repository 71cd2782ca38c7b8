add_library(stoker_object_store STATIC)
stoker_sources(stoker_object_store . EXCEPT transport.cpp)
# This stays out of the batch, so that the fuzz targets can link their own transport in its place.
target_sources(stoker_object_store PRIVATE transport.cpp)
target_link_libraries(stoker_object_store
  PUBLIC stoker_common
  PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::sodium pugixml::pugixml)
