# Defines Stoker::client and Stoker::backend. Their headers include no other package's.
# CMake may come here through /lib, a link to /usr/lib, and there is no /include.
get_filename_component(_stoker_targets "${CMAKE_CURRENT_LIST_DIR}/StokerTargets.cmake" REALPATH)
include("${_stoker_targets}")
unset(_stoker_targets)
