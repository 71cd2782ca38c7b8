#include "device_agent/memory/allocator.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.h"
#include "services/contracts/device/arena_plan.h"

namespace stoker::agent {
namespace {

using Use = Allocator::Segment::Use;

constexpr uint64_t kLargestShared = mebibytes(1).count;
constexpr Bytes kSharedSegment = mebibytes(2);
constexpr std::size_t kLabelLength = 80;

uint64_t aligned(Bytes size) {
  return (std::max<uint64_t>(size.count, 1) + kBufferAlignment - 1) / kBufferAlignment *
         kBufferAlignment;
}

/// Cuts a label to `kLabelLength` bytes, without splitting a UTF-8 character.
std::string shorten(std::string_view label) {
  std::size_t end = std::min(label.size(), kLabelLength);
  while (end > 0 && end < label.size() && (label[end] & 0xC0) == 0x80) {
    --end;
  }
  return printable(label.substr(0, end));
}

}  // namespace

std::string Allocator::Buffer::describe() const {
  return fmt::format("buffer {}{} ({})", HandleSource::serial_of(handle),
                     label.empty() ? "" : " \"" + label + "\"", size);
}

Result<const Allocator::Buffer*> Allocator::allocate(Bytes size, std::string_view label) {
  if (size > options_.quota) {
    return out_of_memory(size, label, fail(Code::kOutOfMemory, "that is more than the quota"));
  }
  const uint64_t length = aligned(size);
  std::optional<Gap> gap = find_gap(length);
  if (gap) {
    ++stats_.cache_hits;
  } else {
    Result<Gap> reserved = reserve(length);
    if (!reserved && !idle_.empty()) {
      empty_cache();
      reserved = reserve(length);
    }
    if (!reserved) {
      return reserved.error().code == Code::kOutOfMemory
                 ? out_of_memory(size, label, reserved.error())
                 : reserved.error();
    }
    gap = *reserved;
  }
  const auto [shared, room, id, offset] = *gap;
  const Segment& segment = segments_.at(id);
  remove_gap(id, offset);
  if (shared && room > length) {
    add_gap(id, offset + length, room - length);
  }
  if (std::erase(idle_, id) != 0) {
    idle_size_ -= segment.memory->size;
  }
  ++stats_.allocations;
  stats_.allocated += size;
  stats_.peak_allocated = std::max(stats_.peak_allocated, stats_.allocated);
  return &place(id, segment.use == Use::kGuarded ? room - length : offset, size, label);
}

const Allocator::Buffer& Allocator::attach(std::shared_ptr<const Memory> memory, Bytes size,
                                           std::string_view label) {
  segments_.emplace(++last_segment_, Segment{std::move(memory), Use::kAttached});
  return place(last_segment_, 0, size, label);
}

Status Allocator::free(uint64_t handle) {
  const auto freed = buffers_.extract(handle);
  if (!freed) {
    return handles_.refuse("buffer", handle);
  }
  const Buffer& buffer = freed.mapped();
  history_.add("free", buffer.size, HandleSource::serial_of(handle), buffer.label);
  Segment& segment = segments_.at(buffer.segment);
  const Bytes size = segment.memory->size;
  if (segment.use != Use::kAttached) {
    stats_.allocated -= buffer.size;
  }
  if (segment.use == Use::kAttached || segment.use == Use::kGuarded ||
      (segment.use == Use::kWhole && size > options_.cache_limit)) {
    release(buffer.segment);
    return {};
  }
  add_gap(buffer.segment, buffer.offset,
          segment.use == Use::kShared ? aligned(buffer.size) : size.count);
  if (--segment.buffers == 0) {
    idle_.push_back(buffer.segment);
    idle_size_ += size;
    shrink_cache_to(options_.cache_limit);
  }
  return {};
}

const Allocator::Buffer* Allocator::find(uint64_t handle) const {
  const auto found = buffers_.find(handle);
  return found != buffers_.end() ? &found->second : nullptr;
}

std::optional<Allocator::Gap> Allocator::find_gap(uint64_t length) const {
  const bool shared = length <= kLargestShared;
  // A large buffer takes all of its segment, so it reuses one only if that is at most an eighth
  // larger than it needs.
  const auto best = gaps_.lower_bound({shared, length, 0, 0});
  if (best == gaps_.end() || std::get<0>(*best) != shared ||
      (!shared && std::get<1>(*best) > source_.round_up({length + length / 8}).count)) {
    return std::nullopt;
  }
  return *best;
}

Result<Allocator::Gap> Allocator::reserve(uint64_t length) {
  const Use use = options_.debug             ? Use::kGuarded
                  : length <= kLargestShared ? Use::kShared
                                             : Use::kWhole;
  const Bytes available = options_.quota - stats_.reserved;
  Bytes size = source_.round_up(use == Use::kShared ? kSharedSegment : Bytes{length});
  if (size > available) {
    size = source_.round_up({length});
  }
  if (size > available) {
    return fail(Code::kOutOfMemory, "{} of the quota is free", available);
  }
  STOKER_ASSIGN(auto memory, source_.reserve(size));
  segments_.emplace(++last_segment_, Segment{std::move(memory), use});
  add_gap(last_segment_, 0, size.count);
  stats_.reserved += size;
  history_.add("reserve", size);
  return Gap{use == Use::kShared, size.count, last_segment_, 0};
}

const Allocator::Buffer& Allocator::place(uint64_t segment, uint64_t offset, Bytes size,
                                          std::string_view label) {
  const uint64_t handle = handles_.next();
  ++segments_.at(segment).buffers;
  segments_.at(segment).occupant = handle;
  const Buffer& buffer = buffers_[handle] = {handle, segment, offset, size, shorten(label)};
  history_.add("allocate", size, HandleSource::serial_of(handle), buffer.label);
  return buffer;
}

void Allocator::add_gap(uint64_t segment, uint64_t offset, uint64_t length) {
  Segment& home = segments_.at(segment);
  if (const auto after = home.gaps.find(offset + length); after != home.gaps.end()) {
    length += after->second;
    remove_gap(segment, after->first);
  }
  if (const auto next = home.gaps.lower_bound(offset); next != home.gaps.begin()) {
    if (const auto [start, before] = *std::prev(next); start + before == offset) {
      remove_gap(segment, start);
      offset = start;
      length += before;
    }
  }
  home.gaps.emplace(offset, length);
  gaps_.emplace(home.use == Use::kShared, length, segment, offset);
}

void Allocator::remove_gap(uint64_t segment, uint64_t offset) {
  Segment& home = segments_.at(segment);
  gaps_.erase({home.use == Use::kShared, home.gaps.at(offset), segment, offset});
  home.gaps.erase(offset);
}

void Allocator::release(uint64_t segment) {
  const Segment& home = segments_.at(segment);
  if (!home.gaps.empty()) {
    remove_gap(segment, 0);
  }
  if (home.use != Use::kAttached) {
    stats_.reserved -= home.memory->size;
    history_.add("release", home.memory->size);
  }
  segments_.erase(segment);
  released_.push_back(segment);
}

void Allocator::shrink_cache_to(Bytes limit) {
  for (; idle_size_ > limit; idle_.pop_front()) {
    idle_size_ -= segments_.at(idle_.front()).memory->size;
    release(idle_.front());
  }
}

Error Allocator::out_of_memory(Bytes size, std::string_view label, const Error& cause) {
  constexpr std::size_t kNamed = 3;
  std::vector<const Buffer*> owned;
  for (const auto& [handle, buffer] : buffers_) {
    if (segments_.at(buffer.segment).use != Use::kAttached) {
      owned.push_back(&buffer);
    }
  }
  std::ranges::sort(owned, std::greater{}, &Buffer::size);
  std::vector<std::string> largest;
  for (std::size_t i = 0; i < std::min(owned.size(), kNamed); ++i) {
    largest.push_back(owned[i]->describe());
  }
  std::vector<std::string> latest;
  for (auto record = history_.records().rbegin();
       record != history_.records().rend() && latest.size() < kNamed; ++record) {
    latest.push_back(fmt::format("{} {}", record->action, record->size));
  }
  history_.add("refuse", size, 0, shorten(label));
  return fail(Code::kOutOfMemory,
              "cannot allocate {}: {}. This client has {} in {} buffers, and a quota of {}. "
              "Largest: [{}]. Latest first: [{}]. Drop tensors, or raise agent.client_quota or "
              "agent.memory_limit",
              size, cause.message, stats_.allocated, owned.size(), options_.quota,
              fmt::join(largest, ", "), fmt::join(latest, ", "));
}

}  // namespace stoker::agent
