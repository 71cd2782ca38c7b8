#pragma once

#include <string>
#include <vector>

#include "stoker/compiler.h"

namespace stoker::cli {

/// A SARIF 2.1.0 log of one build. A note belongs to the error or warning before it.
std::string format_sarif(const std::vector<Diagnostic>& diagnostics, bool succeeded);

/// "note", "warning" or "error".
const char* name_of(Diagnostic::Severity severity);

}  // namespace stoker::cli
