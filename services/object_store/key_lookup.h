#pragma once

#include <optional>
#include <string>

#include "common/process/subprocess.h"

namespace stoker::s3 {

/// Credentials that one of Amazon's tools has handed out.
struct FetchedKeys {
  std::string key_id;
  std::string secret;
  std::string session_token;
  std::optional<WallTime> expiry;
  /// What the tool printed, which `parse_keys` reads.
  std::string text;
};

/// Where and how to ask Amazon's tools for credentials.
struct KeyLookup {
  /// An interpreter that may have botocore. If it does not, the `aws` command is asked.
  std::string python;
  Environment environment;
  Path directory;
};

/// Names the interpreter that this process's lookups use. The default is the `python` beside this
/// program, as in a virtual environment, or else `python3`. Call it before any other thread starts
/// a lookup.
void use_python(std::string program);

/// The lookup that Amazon's tools would make if this process started them now.
KeyLookup own_key_lookup();

/// Has botocore or the `aws` command find credentials wherever it looks for them: an instance's
/// role, a web identity, SSO, a `credential_process` and so on. It blocks for up to half a minute.
Result<FetchedKeys> fetch_keys(const KeyLookup& lookup);

/// Reads the lines that `aws configure export-credentials --format env-no-export` prints.
Result<FetchedKeys> parse_keys(std::string_view text);

}  // namespace stoker::s3
