#pragma once

#include <map>
#include <string>

#include "common/files/file_system.h"

namespace stoker::s3 {

/// Values by their keys, which are in lower case. A key that is indented under another, as
/// `endpoint_url` may be under `s3 =`, is named "s3.endpoint_url".
using ConfigSection = std::map<std::string, std::string>;

/// Sections by their headings, such as "default", "profile lab" or "services local".
using ConfigFile = std::map<std::string, ConfigSection>;

/// Reads a config or credentials file of the AWS tools. It is empty if there is no such file. INI
/// libraries read these files otherwise than those tools do: they cut long names, and misjudge
/// indented lines.
Result<ConfigFile> read_aws_config(const Path& file);

}  // namespace stoker::s3
