// What an object store answers. This file stands in for transport.cpp when the program is linked,
// so no target can reach a network.
#include <algorithm>

#include "cache_service/tiers/object_tier.h"
#include "common/text.h"
#include "tests/fuzz/target.h"

namespace stoker {
namespace {

std::mutex exchange_mutex;
/// The bodies of the replies to come, last first.
std::vector<std::string> replies;
std::string last_sent;

}  // namespace

s3::Transport::Transport(Environment variables) : accounts_(std::move(variables)) {}
s3::Transport::~Transport() = default;

Result<s3::Response> s3::Transport::send(const Request& request) {
  const std::scoped_lock lock(exchange_mutex);
  last_sent = text_of(request.body);
  if (replies.empty()) {
    return fail(Code::kStorageError, "the store has no more to say");
  }
  Response response{replies.back(), replies.back(), {replies.back().size()}};
  replies.pop_back();
  return response;
}

namespace fuzz {
namespace {

/// One reply to a line, given to a listing and then to an upload in two parts.
bool s3_replies(std::string_view input) {
  const auto lines = split(input, '\n');
  const s3::Url url{"bucket", "run"};
  s3::ObjectStore store({}, {.part_size = {4}});
  replies.assign(lines.rbegin(), lines.rend());
  const auto names = store.list(url, s3::ObjectStore::Pages::kAll);
  expect(!names || (std::ranges::is_sorted(*names) && std::ranges::count(*names, "") == 0),
         "a listing is sorted names");
  return store.put(url, bytes_of("contents")) && names && !names->empty();
}

cache::ObjectTier& tier() {
  static host::Metrics metrics;
  static cache::ObjectTier tier({"bucket", "cache"}, {metrics, "object_store"});
  return tier;
}

cache::TierEntry sample() { return {.address = "default:key", .value = std::string(200, 'v')}; }

bool tier_object(std::string_view input) {
  cache::TierEntry entry{sample().address};
  replies = {"", std::string(input)};
  const bool hit = must(tier().fetch({&entry, 1})).at(0);
  expect(!hit || entry.value == sample().value, "a hit is what was stored");
  return hit;
}

std::string tier_object_seed() {
  replies = {""};
  must(tier().store(std::array{sample()}));
  return last_sent;
}

}  // namespace

std::vector<Target> object_store_targets() {
  return {{"s3-replies", s3_replies}, {"tier-object", tier_object, tier_object_seed}};
}

}  // namespace fuzz
}  // namespace stoker
