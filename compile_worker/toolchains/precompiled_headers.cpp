#include "compile_worker/toolchains/precompiled_headers.h"

#include <algorithm>

#include "common/text.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kEntriesKept = 64;
/// Only a few are kept, because one of PyTorch's headers takes 100 to 700 MiB.
constexpr std::size_t kHeadersKept = 4;

bool is_plain_include(std::string_view line) {
  constexpr std::string_view kStart = "#include <";
  return line.starts_with(kStart) && line.find('>') == line.size() - 1;
}

}  // namespace

Preamble split_preamble(std::string_view source) {
  Preamble preamble;
  for (std::size_t end = source.find('\n'); end != std::string_view::npos;
       end = source.find('\n')) {
    const std::string_view line = trim(source.substr(0, end));
    if (line.find_first_of("\\\r") != std::string_view::npos) {
      break;
    }
    if (is_plain_include(line)) {
      preamble.includes.append(line) += '\n';
    } else if (!line.empty() && !line.starts_with("//")) {
      break;
    }
    preamble.rest += '\n';
    source.remove_prefix(end + 1);
  }
  preamble.rest += source;
  return preamble;
}

bool PrecompiledHeaders::touch(const Digest& id) {
  const auto found = std::ranges::find(entries_, id, [](const auto& entry) { return entry->id; });
  if (found == entries_.end()) {
    entries_.push_front(std::make_shared<Entry>(Entry{id, State::kSeen, nullptr}));
    trim();
    return false;
  }
  entries_.splice(entries_.begin(), entries_, found);
  return true;
}

void PrecompiledHeaders::expect(const Digest& id) {
  const std::scoped_lock lock(mutex_);
  touch(id);
}

PrecompiledHeaders::Header PrecompiledHeaders::get(
    const Digest& id, const std::stop_token& stop,
    const std::function<Result<PrecompiledHeader>()>& make) {
  std::unique_lock lock(mutex_);
  if (!touch(id)) {
    return nullptr;
  }
  const std::shared_ptr<Entry> entry = entries_.front();
  if (!done_.wait(lock, stop, [&] { return entry->state != State::kMaking; })) {
    return nullptr;
  }
  if (entry->state == State::kDone) {
    return entry->header;
  }

  entry->state = State::kMaking;
  lock.unlock();
  auto made = make();
  lock.lock();
  entry->state = State::kDone;
  if (made) {
    entry->header = std::make_shared<const PrecompiledHeader>(*std::move(made));
  } else if (made.error().code == Code::kCancelled || made.error().code == Code::kUnavailable) {
    // The compiler was stopped through no fault of the headers, so a later build may try again.
    entry->state = State::kSeen;
  } else {
    log::info("building without a precompiled header: {}", made.error().message.substr(0, 200));
  }
  trim();
  done_.notify_all();
  return entry->header;
}

void PrecompiledHeaders::trim() {
  std::size_t headers = 0;
  entries_.remove_if([&](const auto& entry) { return entry->header && ++headers > kHeadersKept; });
  if (entries_.size() > kEntriesKept) {
    entries_.pop_back();
  }
}

}  // namespace stoker::compile
