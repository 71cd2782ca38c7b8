# A folder's sources are compiled as one batch, because most of the time for a single source goes on
# headers and templates that its neighbours need too. A batch never spans folders, so a new file
# changes only its own. scripts/lint checks that each source still compiles alone, and that no two
# in a folder use one private name.
option(STOKER_BATCHES "Compile each folder's sources as one unit" ON)

# stoker_batch(TARGET NAME SOURCE...)
# CMake's own unity files hold absolute paths, which would keep ccache from hitting across checkouts.
function(stoker_batch target name)
  list(LENGTH ARGN count)
  if(NOT STOKER_BATCHES OR count LESS 2)
    target_sources(${target} PRIVATE ${ARGN})
    return()
  endif()
  set(text "")
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
    string(APPEND text "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  set(batch "${CMAKE_CURRENT_BINARY_DIR}/${name}.batch.cpp")
  file(CONFIGURE OUTPUT "${batch}" CONTENT "${text}" @ONLY)
  target_sources(${target} PRIVATE "${batch}")
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  # g++ takes an included source for a header, where a member of a file-local type is a mistake.
  set_property(SOURCE "${batch}" APPEND PROPERTY COMPILE_OPTIONS
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# stoker_sources(TARGET FOLDER... [EXCEPT FILE...])
# Adds every .cpp file in the folders to the target, apart from main.cpp and the exceptions.
function(stoker_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" EXCEPT)
  foreach(folder IN LISTS arg_UNPARSED_ARGUMENTS)
    file(GLOB sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS "${folder}/*.cpp")
    list(REMOVE_ITEM sources main.cpp "${folder}/main.cpp" ${arg_EXCEPT})
    string(REGEX REPLACE "^\\.$" ${target} name "${folder}")
    stoker_batch(${target} ${name} ${sources})
  endforeach()
endfunction()
