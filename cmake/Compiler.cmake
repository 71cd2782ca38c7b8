set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Programs find each other side by side, in the build tree as when installed.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

add_compile_options(
  -Wall -Wextra -Wshadow=local -Wnon-virtual-dtor -Woverloaded-virtual -fno-semantic-interposition
  # Designated initializers leave fields at their defaults on purpose.
  -Wno-missing-field-initializers
  # g++ 12 reports these falsely inside std::string and std::variant.
  -Wno-restrict -Wno-maybe-uninitialized)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-Wl,--as-needed)

# Links programs with GNU ld, whatever the presets choose. mold 1.10 also takes batches from an
# archive that nothing calls, so these would load libcurl and its dependencies at every start.
function(stoker_link_only_what_is_used)
  foreach(program IN LISTS ARGN)
    target_link_options(${program} PRIVATE -fuse-ld=bfd)
  endforeach()
endfunction()
