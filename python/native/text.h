#pragma once

#include <string_view>

#include "common/files/file_system.h"
#include "python/native/binding.h"

namespace stoker::python {

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline nb::bytes bytes_from(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

/// Decodes a message. It may quote bytes that are not UTF-8, and those are replaced.
inline nb::object text_from(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

/// Converts a path as `os.fsencode` does, so that any name that the file system allows will do.
/// None gives an empty path, and an empty string gives ".".
inline Path to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  if (path.is_none()) {
    return {};
  }
  if (PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&encoded)) == 0) {
    throw nb::python_error();
  }
  Path converted = nb::steal<nb::bytes>(encoded).c_str();
  return converted.empty() ? "." : converted;
}

}  // namespace stoker::python
