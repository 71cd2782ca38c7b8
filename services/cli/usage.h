#pragma once

#include <optional>

namespace CLI {
class App;
}

namespace stoker::cli {

/// Parses the words, which may be `help COMMAND…`. Gives the exit status if they asked for help or
/// were wrong, which has then been printed.
std::optional<int> parse_or_explain(CLI::App& root, int argc, char** argv);

}  // namespace stoker::cli
