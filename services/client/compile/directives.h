#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stoker::compile {

/// The name in an `#include`. `quoted` is true for "name", and false for <name>.
struct HeaderName {
  std::string name;
  bool quoted = false;
  bool operator==(const HeaderName&) const = default;
};

/// Everything outside a C or C++ file that its meaning may depend on, found by scanning its text.
/// Conditionals are not evaluated, so this covers every way in which the file could be
/// preprocessed.
struct Directives {
  /// The headers that `#include` or `__has_include` names, in order.
  std::vector<HeaderName> headers;
  /// True if it has `#include MACRO`, which only a real preprocessor can resolve.
  bool computed_include = false;
  bool pragma_once = false;
  /// True if it mentions `__FILE__` or the like, so that its path may matter to the program. A
  /// `__FILE__` that `__LINE__` follows is taken for part of a message, and does not count.
  bool names_own_path = false;
  /// Names something in the file that no cache key can cover, such as "__TIME__". Empty if there is
  /// none.
  std::string uncacheable;
};

Directives scan_directives(std::string_view text);

/// Whether a build that is given `-D<definition>` can still be cached. It cannot if the macro names
/// a header, or holds something that would make a source uncacheable.
bool is_cacheable_macro(std::string definition);

}  // namespace stoker::compile
