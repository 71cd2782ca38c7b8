#include "services/cli/supervisor/hang_watch.h"

#include <algorithm>

#include "services/contracts/job/job_socket.h"

namespace stoker::cli {
namespace {

constexpr int kPausesInLimit = 10;
/// A longer time between two looks means that this process was suspended, and the job with it.
constexpr Duration kLongestLook = 2s;
/// How long ranks may wait in a collective once a peer on another node is known to have crashed.
constexpr Duration kWaitForDeadPeer = 5s;

}  // namespace

Duration HangLimit::current() const {
  const Duration base =
      mode_ == Mode::kAuto ? std::max(least_, kPausesInLimit * longest_pause_) : least_;
  return from_seconds(to_seconds(base) * factor_);
}

void HangLimit::note_hang(std::optional<std::int64_t> step) {
  if (std::exchange(last_hang_, step) == std::optional(step)) {
    factor_ *= 2;
  }
}

std::vector<Member*> HangWatch::ranks() const {
  std::vector<Member*> ranks;
  std::vector<Member*> beating;
  for (Member& member : processes_.members()) {
    if (member.is_alive() && member.is_rank()) {
      ranks.push_back(&member);
    } else if (member.is_alive() && member.has_beaten()) {
      beating.push_back(&member);
    }
  }
  return ranks.empty() ? beating : ranks;
}

int HangWatch::world_size() const {
  int size = 1;
  for (const Member* rank : ranks()) {
    size = std::max(size, rank->facts.world_size);
  }
  return size;
}

int HangWatch::watched_ranks() const {
  // A rank that has ended still counts, since it cannot be the one that is busy.
  std::set<int> numbers;
  for (const Member& member : processes_.members()) {
    if (member.is_rank() || member.has_beaten() || (!member.is_alive() && member.facts.rank >= 0)) {
      numbers.insert(member.rank());
    }
  }
  return static_cast<int>(numbers.size());
}

bool HangWatch::sees_all_ranks() const {
  return std::max<std::int64_t>(watched_ranks(), link_ ? link_->view().watched_ranks : 0) >=
         world_size();
}

void HangWatch::link_nodes() {
  const std::vector<Member*> live = ranks();
  const auto with_store =
      std::ranges::find_if(live, [](const Member* rank) { return rank->facts.store_port != 0; });
  if (with_store == live.end()) {
    return;
  }
  if (watched_ranks() >= world_size()) {
    link_.reset();
    return;
  }
  const Facts& facts = (*with_store)->facts;
  std::string store =
      fmt::format("{}:{}/{}", facts.store_host, facts.store_port, facts.store_prefix);
  if (!link_ || store != linked_store_) {
    link_.emplace(facts);
    linked_store_ = std::move(store);
    signs_elsewhere_ = 0;
  }
  link_->set_watched_ranks(watched_ranks());
}

void HangWatch::note_sign(Duration age) {
  // The first look after a step cannot see a sign, so that much of any pause is not real.
  if (has_begun_ && quiet_ - age > kLongestLook) {
    limit_.note_pause(quiet_ - age - kLongestLook);
  }
  quiet_ = std::min(quiet_, age);
}

void HangWatch::look() {
  const Instant now = std::chrono::steady_clock::now();
  quiet_ += std::min(now - std::exchange(looked_at_, now), kLongestLook);
  if (limit_.mode() == HangLimit::Mode::kOff) {
    return;
  }
  link_nodes();

  Instant last_beat{};
  for (const Member& member : processes_.members()) {
    last_beat = std::max(last_beat, job::from_page_time(member.page().last_beat_at));
  }
  const std::vector<Member*> live = ranks();
  bool has_sign = std::exchange(last_beat_, last_beat) != last_beat;
  if (has_sign) {
    note_sign(std::max(now - last_beat, Duration::zero()));
    signs_.reset();
  }
  has_begun_ = std::ranges::any_of(live, &Member::has_beaten);
  // In the fixed mode the look still tells which ranks are waiting for the others.
  if (!has_sign && (has_begun_ || link_) &&
      signs_.look(live, processes_.table(), quiet_ >= limit_.least() / 12) &&
      limit_.mode() == HangLimit::Mode::kAuto) {
    has_sign = true;
    note_sign({});
  }
  if (link_ && has_sign) {
    link_->note_sign_of_life();
  }
  if (link_) {
    const std::int64_t signs = link_->view().signs_elsewhere;
    if (std::exchange(signs_elsewhere_, signs) != signs && !has_sign) {
      note_sign({});
    }
  } else if (!has_begun_) {
    quiet_ = {};
  }

  // A process that is stepping is left undisturbed. Its answer is used at the next look.
  for (Member& member : processes_.members()) {
    if (member.socket && job::from_page_time(member.page().last_beat_at) < now - 500ms &&
        member.facts.stack_file >= 0 && member.facts.probe == member.probes_sent) {
      job::send_packet(member.socket.get(), fmt::format("probe {}", ++member.probes_sent));
    }
  }
}

bool HangWatch::is_hung() const {
  if (has_begun_ && quiet_ >= limit_.current()) {
    return true;
  }
  return link_ && !ranks().empty() && quiet_ >= limit_.least() / 2 &&
         std::ranges::any_of(from_news(link_->view().news),
                             [](const Failure& each) { return each.cause == job::Cause::kHang; });
}

std::optional<Failure> HangWatch::crash_elsewhere() const {
  const std::vector<Member*> live = ranks();
  if (!link_ || quiet_ < kWaitForDeadPeer || live.empty() ||
      !std::ranges::all_of(live, [&](const Member* rank) { return was_waiting(*rank); })) {
    return std::nullopt;
  }
  for (Failure& failure : from_news(link_->view().news)) {
    if (failure.cause != job::Cause::kHang) {
      failure.at = last_sign_at();
      return std::move(failure);
    }
  }
  return std::nullopt;
}

}  // namespace stoker::cli
