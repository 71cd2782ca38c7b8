#include "services/cli/timeline.h"

#include <algorithm>

#include "services/cli/json.h"
#include "services/rpc/message.h"

namespace stoker::cli {
namespace {

constexpr std::size_t kMostSpans = 1'000'000;
/// Extra rows get made-up thread ids from here on, which is above any that Linux gives a thread.
constexpr int kFirstExtraThread = 5'000'000;

/// A row of the timeline, whose spans must nest.
struct Track {
  int id = 0;
  /// The ends of the spans that are open, innermost last.
  std::vector<std::uint64_t> open{};

  bool take(std::uint64_t begin, std::uint64_t end, bool may_nest) {
    std::erase_if(open, [&](std::uint64_t ends) { return ends <= begin; });
    const bool fits = open.empty() || (may_nest && end <= open.back());
    if (fits) {
      open.push_back(end);
    }
    return fits;
  }
};

Json naming(std::string_view what, int pid, int thread, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", pid}, {"tid", thread}, {"args", {{"name", name}}}};
}

}  // namespace

void Timeline::add(schema::DaemonTrace::Reply::Reader recorded) {
  dropped_ += recorded.getDropped();
  for (const auto span : recorded.getSpans()) {
    if (spans_.size() == kMostSpans) {
      ++dropped_;
      continue;
    }
    spans_.push_back({std::string(rpc::view(span.getName())),
                      std::string(rpc::view(span.getDetail())), span.getPid(), span.getThread(),
                      span.getBeginNanos(), span.getEndNanos(), span.getRequest()});
    if (span.getProcess().size() != 0) {
      processes_[span.getPid()] = rpc::view(span.getProcess());
    }
  }
}

std::string Timeline::to_json() {
  std::string text = R"({"displayTimeUnit":"ms","traceEvents":[)";
  auto emit = [&, separator = ""](const Json& event) mutable {
    text += fmt::format("{}\n{}", std::exchange(separator, ","),
                        event.dump(-1, ' ', false, Json::error_handler_t::replace));
  };
  for (const auto& [pid, name] : processes_) {
    emit(naming("process_name", pid, pid, name));
  }
  std::ranges::sort(spans_, {}, [](const Span& span) { return std::pair(span.begin, ~span.end); });
  std::map<std::uint64_t, std::pair<const Span*, const Span*>> first_and_last;
  for (const Span& span : spans_) {
    first_and_last.try_emplace(span.request, &span, &span).first->second.second = &span;
  }

  // A thread may need several rows, because requests in progress overlap, as do the calls that one
  // thread has in flight.
  std::map<std::pair<int, int>, std::vector<Track>> tracks;
  int extra = kFirstExtraThread;
  for (const Span& span : spans_) {
    std::vector<Track>& rows = tracks[{span.pid, span.thread}];
    auto row = std::ranges::find_if(
        rows, [&](Track& track) { return track.take(span.begin, span.end, span.thread != 0); });
    if (row == rows.end()) {
      row =
          rows.insert(row, {rows.empty() && span.thread != 0 ? span.thread : extra++, {span.end}});
      emit(naming("thread_name", span.pid, row->id,
                  span.thread == 0 ? "requests" : fmt::format("thread {}", span.thread)));
    }
    Json event{{"ph", "X"},
               {"cat", "stoker"},
               {"name", span.name},
               {"pid", span.pid},
               {"tid", row->id},
               {"ts", static_cast<double>(span.begin - spans_.front().begin) / 1000},
               {"dur", static_cast<double>(span.end - span.begin) / 1000}};
    if (!span.detail.empty()) {
      event["args"]["detail"] = span.detail;
    }
    if (const auto [first, last] = first_and_last[span.request];
        span.request != 0 && first != last) {
      event["bind_id"] = fmt::format("{:#x}", span.request);
      event["flow_in"] = &span != first;
      event["flow_out"] = &span != last;
    }
    emit(event);
  }
  return text + "\n]}\n";
}

}  // namespace stoker::cli
