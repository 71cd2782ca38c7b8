#pragma once

#include <string>

#include "common/files/file_system.h"

namespace stoker::s3 {

/// Whether the path names an object or a prefix. "s3:/bucket" counts, since that is what Python's
/// `Path` makes of a URL.
bool is_url(const Path& path);

struct Url {
  std::string bucket;
  /// With no slash at either end. Empty for the whole bucket.
  std::string key;

  static Result<Url> parse(std::string_view text);

  Url operator/(std::string_view name) const;
  /// s3://BUCKET/KEY
  std::string text() const;
};

}  // namespace stoker::s3
