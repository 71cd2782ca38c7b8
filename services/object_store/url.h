#pragma once

#include <string>

#include "common/files/file_system.h"

namespace stoker::s3 {

/// Whether the path names an object or a prefix. "s3:/bucket" counts, since that is what Python's
/// `Path` makes of a URL.
bool is_url(const Path& path);

/// Names an object, or a prefix, in a bucket.
struct Url {
  std::string bucket;
  /// The key has no slash at either end, and is empty for the whole bucket.
  std::string key;

  static Result<Url> parse(std::string_view text);

  Url operator/(std::string_view name) const;
  /// Returns s3://BUCKET/KEY.
  std::string text() const;
};

}  // namespace stoker::s3
