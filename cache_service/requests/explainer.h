#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache_service/requests/miss_log.h"

namespace stoker::cache {

/// A field that the missed key and the nearest entry do not have in common.
struct Difference {
  std::string field;
  std::optional<std::string> wanted;
  std::optional<std::string> stored;
  bool operator==(const Difference&) const = default;
};

struct Explanation {
  /// Empty if no entry of the kind, with fields, is older than the miss.
  std::string nearest;
  std::vector<Difference> differences;
  /// The fields are the same but for their order.
  bool reordered = false;
  /// Not every entry of the kind was compared.
  bool partial = false;
};

/// Fields may repeat a name, as flags do; those that differ are paired in order.
std::vector<Difference> compare(std::span<const Field> wanted, std::span<const Field> stored);

/// Finds the entry that a miss came nearest to. It reads each kind of key once, so use one for a
/// list of misses and then drop it. Not thread-safe.
///
/// A field weighs as much as the number of values it has in the store. So after a header changes,
/// a kernel is matched with its own earlier build, and not with another kernel that has the new
/// header and differs only in its source.
class Explainer {
 public:
  explicit Explainer(Store& store) : store_(store) {}

  Result<Explanation> explain(const Miss& miss);

 private:
  /// The hashes of a field's name and of its value, in the high and low half.
  using Fingerprint = std::uint64_t;

  struct Candidate {
    std::string address;
    Stamp created = 0;
    std::vector<Fingerprint> fingerprints;
  };
  struct Kind {
    std::vector<Candidate> candidates;
    std::unordered_map<std::uint32_t, std::uint64_t> weights;
    bool partial = false;

    std::uint64_t distance(std::span<const Fingerprint> a, std::span<const Fingerprint> b) const;
  };

  static std::vector<Fingerprint> fingerprints_of(std::span<const Field> fields);
  Result<std::vector<Field>> fields_at(std::string_view address);
  Result<Kind> load(const std::string& prefix);

  Store& store_;
  std::unordered_map<std::string, Kind> kinds_;
};

}  // namespace stoker::cache
