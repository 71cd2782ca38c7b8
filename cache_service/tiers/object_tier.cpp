#include "cache_service/tiers/object_tier.h"

#include "common/parallel.h"
#include "services/contracts/cache/compression.h"
#include "services/contracts/cache/packing.h"
#include "services/contracts/cache/wire.h"
#include "services/host/log.h"

namespace stoker::cache {
namespace {

/// The format's version is also in each object's name (`kFolder`), so a release never fetches an
/// object that it cannot read.
constexpr std::string_view kMagic = "stoker-entry-1\n";
constexpr std::string_view kFolder = "v1";
constexpr Bytes kLargestObject = kMaxRemoteValue + mebibytes(1);
constexpr unsigned kUploadsInFlight = 8;

/// The digest covers the address, so an object that was copied to another name is refused.
Digest digest_of_entry(const TierEntry& entry) {
  return Hasher().field(entry.address).field(entry.value).finish();
}

std::string pack(const TierEntry& entry) {
  return Packer()
      .raw(kMagic)
      .digest(digest_of_entry(entry))
      .number(static_cast<std::uint64_t>(entry.cost.count()))
      .raw(compress(entry.value))
      .take();
}

/// Fills in the entry's value and cost. Returns false unless the object is intact, and was written
/// for that entry's address.
bool unpack(std::string_view object, TierEntry& entry) {
  Unpacker in(object);
  const bool is_ours = in.raw(kMagic.size()) == kMagic;
  const Digest digest = in.digest();
  entry.cost =
      std::chrono::milliseconds(std::min<std::uint64_t>(in.number<std::uint64_t>(), INT32_MAX));
  std::string scratch;
  const auto value = decompress(in.rest(), kMaxRemoteValue, scratch);
  entry.value = value ? *value : "";
  return is_ours && in.ok() && value && digest == digest_of_entry(entry);
}

}  // namespace

ObjectTier::ObjectTier(const s3::Url& prefix, TierMetrics metrics)
    : Tier("the object store", metrics),
      root_(prefix / kFolder),
      store_(s3::account_variables(),
             {.part_size = kLargestObject, .silence_limit = 3s, .attempts = 3}) {}

s3::Url ObjectTier::url_of(std::string_view address) const {
  return root_ / fmt::format("{}-{}", key_at(address).space, Digest::of(address).hex());
}

Result<std::vector<bool>> ObjectTier::fetch(std::span<TierEntry> entries) {
  std::vector<bool> present;
  for (TierEntry& entry : entries) {
    const s3::Url url = url_of(entry.address);
    const auto object = store_.get(url, kLargestObject);
    if (!object && object.error().code != Code::kNotFound) {
      return object.error();
    }
    present.push_back(object && unpack(object->body, entry));
    if (object && !present.back()) {
      log::warning("{} failed its digest, and is being removed", url.text());
      STOKER_TRY(store_.remove(url));
    }
  }
  return present;
}

Result<std::vector<bool>> ObjectTier::store(std::span<const TierEntry> entries) {
  // Threads cannot safely write to neighbouring elements of a `vector<bool>`.
  std::vector<std::uint8_t> lost(entries.size());
  STOKER_TRY(run_parallel(entries.size(), kUploadsInFlight, [&](size_t index, unsigned) {
    const TierEntry& entry = entries[index];
    const std::string object = pack(entry);
    const Status put = entry.replace ? store_.put(url_of(entry.address), bytes_of(object))
                                     : store_.put_new(url_of(entry.address), bytes_of(object));
    lost[index] = !put && put.error().code == Code::kAlreadyExists ? 1 : 0;
    return lost[index] != 0 ? Status() : put;
  }));
  return std::vector<bool>(lost.begin(), lost.end());
}

Status ObjectTier::probe() {
  STOKER_TRY(store_.list(root_ / "probe", s3::ObjectStore::Pages::kFirst));
  return {};
}

}  // namespace stoker::cache
