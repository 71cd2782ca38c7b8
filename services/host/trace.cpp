#include "services/host/trace.h"

#include <unistd.h>

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>

#include "services/schema/daemon.capnp.h"

namespace stoker::trace {
namespace {

constexpr std::size_t kMostSpans = 100'000;
constexpr std::size_t kLongestDetail = 256;

struct Record {
  std::string_view name;
  std::string detail;
  pid_t pid;
  pid_t thread;
  Instant begin;
  Instant end;
  rpc::RequestId request;
};

/// The spans that have not been taken yet.
struct Recording {
  std::vector<Record> records;
  /// The name of each process. It is read when the span is recorded, since a client may be gone by
  /// the time that its spans are taken.
  std::map<pid_t, std::string> processes;
  std::uint64_t dropped = 0;
};

std::atomic<rpc::SessionId> tracer{};
std::mutex mutex;
Recording recording;

bool is_on() { return tracer != rpc::SessionId{}; }

void add(Record record) {
  const std::scoped_lock lock(mutex);
  if (recording.records.size() == kMostSpans) {
    ++recording.dropped;
    return;
  }
  if (const auto [process, is_new] = recording.processes.try_emplace(record.pid); is_new) {
    std::ifstream name(fmt::format("/proc/{}/comm", record.pid));
    std::getline(name, process->second);
  }
  recording.records.push_back(std::move(record));
}

Recording take() {
  const std::scoped_lock lock(mutex);
  return std::exchange(recording, {});
}

void answer(const rpc::Call<schema::DaemonTrace>& call) {
  if (is_on() && tracer != call.peer().session) {
    call.fail(fail(Code::kAlreadyExists, "another trace is being recorded"));
    return;
  }
  tracer = call.peer().session;
  Recording taken = take();
  rpc::Call<schema::DaemonTrace>::Reply reply;
  reply->setDropped(taken.dropped);
  auto spans = reply->initSpans(static_cast<unsigned>(taken.records.size()));
  for (unsigned i = 0; i < spans.size(); ++i) {
    const Record& record = taken.records[i];
    spans[i].setName(rpc::data(record.name));
    spans[i].setDetail(rpc::data(record.detail));
    spans[i].setPid(record.pid);
    spans[i].setThread(record.thread);
    spans[i].setBeginNanos(record.begin.time_since_epoch().count());
    spans[i].setEndNanos(record.end.time_since_epoch().count());
    spans[i].setRequest(static_cast<std::uint64_t>(record.request));
    spans[i].setProcess(rpc::data(taken.processes[record.pid]));
  }
  call.reply(std::move(reply));
}

}  // namespace

void serve(rpc::Server& server) {
  server.handle<schema::DaemonTrace>(answer);
  server.on_session_end([](const rpc::Peer& peer) {
    if (peer.session == tracer) {
      tracer = rpc::SessionId{};
      take();
    }
  });
}

void record_request(const rpc::AnsweredRequest& answered) {
  if (!is_on() || answered.method == "Ping" || answered.method.starts_with("Daemon")) {
    return;
  }
  const Instant now = std::chrono::steady_clock::now();
  const std::string error(answered.error ? name_of(*answered.error) : "");
  const auto& [called, sent] = std::tie(answered.called, answered.sent);
  if (answered.client != 0 && called.thread != 0 && called.at <= sent.at &&
      sent.at <= answered.received) {
    add({answered.method, error, answered.client, called.thread, called.at, now, answered.id});
    add({"send", "", answered.client, sent.thread, sent.at, answered.received, answered.id});
  }
  add({answered.method, error, ::getpid(), 0, answered.received, now, answered.id});
}

Span::Span(std::string_view name, rpc::RequestId request, std::string_view detail)
    : name_(name), request_(request) {
  if (is_on()) {
    detail_ = detail.substr(0, kLongestDetail);
    begin_ = std::chrono::steady_clock::now();
  }
}

Span::~Span() {
  if (is_on() && begin_ != Instant{}) {
    add({name_, std::move(detail_), ::getpid(), ::gettid(), begin_,
         std::chrono::steady_clock::now(), request_});
  }
}

}  // namespace stoker::trace
