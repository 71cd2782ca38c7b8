#include "services/cli/run_report.h"

#include <map>

#include "common/clock.h"
#include "services/cli/json.h"

namespace stoker::cli {
namespace {

struct Totals {
  /// These count lookups by their result, such as "hit" or "built".
  std::map<std::string, int> graphs;
  std::map<std::string, int> kernels;
  double saved_seconds = 0;
  double queue_wait_seconds = 0;
  int greatest_depth = 0;
};

Totals add_up(std::istream& log) {
  Totals totals;
  for (std::string line; std::getline(log, line);) {
    // A process that was killed may have left half a line.
    const Json event = Json::parse(line, nullptr, false);
    if (event.is_object()) {
      const std::string kind = event.value("kind", "");
      const bool kernel = kind == "cxx" || kind == "triton";
      ++(kernel ? totals.kernels : totals.graphs)[event.value("result", "")];
      totals.saved_seconds += event.value("saved_seconds", 0.0);
      totals.queue_wait_seconds += event.value("queue_wait_seconds", 0.0);
      totals.greatest_depth = std::max(totals.greatest_depth, event.value("queue_depth", 0));
    }
  }
  return totals;
}

std::string if_any(int count, std::string_view what) {
  return count == 0 ? "" : fmt::format(", {} {}", count, what);
}

}  // namespace

std::string report_run(std::istream& log, int restarts, bool as_json) {
  auto [graphs, kernels, saved, waited, depth] = add_up(log);
  if (graphs.empty() && kernels.empty() && !as_json) {
    return "stoker: nothing was compiled\n";
  }
  const int graph_errors = graphs["error"] + graphs["timeout"];
  if (as_json) {
    const Json report{
        {"graphs", {{"hits", graphs["hit"]}, {"misses", graphs["miss"]}, {"errors", graph_errors}}},
        {"kernels",
         {{"hits", kernels["hit"]},
          {"built", kernels["built"]},
          {"built_locally", kernels["local"]},
          {"not_cacheable", kernels["passed"]},
          {"failed", kernels["failed"]}}},
        {"queue_wait_seconds", waited},
        {"queue_depth_max", depth},
        {"saved_seconds", saved},
        {"restarts", restarts}};
    return report.dump() + "\n";
  }
  return fmt::format(
      "stoker: graphs: {} hits, {} misses{}\n"
      "stoker: kernels: {} hits, {} built{}{}{}\n"
      "stoker: queue: {:.1f} s of waiting in all, greatest depth {}\n"
      "stoker: compile time saved: {:.1f} s\n",
      graphs["hit"], graphs["miss"], if_any(graph_errors, "cache errors"), kernels["hit"],
      kernels["built"], if_any(kernels["local"], "built locally (see `stoker status`)"),
      if_any(kernels["passed"], "not cacheable"), if_any(kernels["failed"], "failed"), waited,
      depth, saved);
}

}  // namespace stoker::cli
