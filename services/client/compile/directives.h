#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stoker::compile {

struct HeaderName {
  std::string name;
  bool quoted = false;
  bool operator==(const HeaderName&) const = default;
};

/// What a C or C++ file can ask of the world outside it. Conditionals are not evaluated, so this
/// covers every way in which the file could be preprocessed.
struct Directives {
  /// Named by `#include` or `__has_include`, in order.
  std::vector<HeaderName> headers;
  /// Has `#include MACRO`, which only a preprocessor can resolve.
  bool computed_include = false;
  bool pragma_once = false;
  /// Mentions `__FILE__` or the like.
  bool names_own_path = false;
  /// If not empty, something here that no key can cover, such as "__TIME__".
  std::string uncacheable;
};

Directives scan_directives(std::string_view text);

/// Whether a build that is given `-D<definition>` can still be cached. It cannot if the macro names
/// a header, or holds something that would make a source uncacheable.
bool is_cacheable_macro(std::string definition);

}  // namespace stoker::compile
