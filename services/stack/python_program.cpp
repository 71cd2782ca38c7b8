#include "services/stack/python_program.h"

#include <unistd.h>

namespace stoker {

std::string python_beside(const Path& programs) {
  const Path beside = programs / "python";
  return ::access(beside.c_str(), X_OK) == 0 ? beside.native() : "python3";
}

}  // namespace stoker
