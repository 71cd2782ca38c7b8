#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache_service/requests/miss_log.h"

namespace stoker::cache {

/// A field in which the missed key differs from the nearest entry. `wanted` is its value in the key
/// that missed, and `stored` is its value in the entry. Either is empty if that side lacks the
/// field.
struct Difference {
  std::string field;
  std::optional<std::string> wanted;
  std::optional<std::string> stored;
  bool operator==(const Difference&) const = default;
};

/// Why a lookup missed, as `stoker cache explain` reports it.
struct Explanation {
  /// The key of the most similar entry. Empty if, at the time of the miss, no entry of the same
  /// kind had fields to compare.
  std::string nearest;
  std::vector<Difference> differences;
  /// True if the two have the same fields, but in another order.
  bool reordered = false;
  /// True if there were too many entries of the kind to compare them all.
  bool partial = false;
};

/// Lists the fields that differ. A name may occur several times, as with compiler flags. Equal
/// fields cancel out, and the remaining ones of each name are paired in order.
std::vector<Difference> compare(std::span<const Field> wanted, std::span<const Field> stored);

/// Finds the stored entry whose fields are most like those of a key that missed. It compares only
/// keys of the same kind, which is the part up to the last slash. It loads each kind once and never
/// refreshes it, so make an explainer for one list of misses and then drop it. Not thread-safe.
///
/// A difference counts for more in a field that has many distinct values in the store. So after a
/// header changes, a kernel is matched with its own earlier build, and not with another kernel that
/// has the new header and differs only in its source.
class Explainer {
 public:
  /// `store` must outlive the explainer.
  explicit Explainer(Store& store) : store_(store) {}

  Result<Explanation> explain(const Miss& miss);

 private:
  /// A field, as the hash of its name in the high 32 bits and that of its value in the low ones.
  using Fingerprint = std::uint64_t;

  struct Candidate {
    std::string address;
    Stamp created = 0;
    std::vector<Fingerprint> fingerprints;
  };
  /// All the entries of one kind of key.
  struct Kind {
    std::vector<Candidate> candidates;
    /// How much a difference in a field counts, by the hash of the field's name.
    std::unordered_map<std::uint32_t, std::uint64_t> weights;
    bool partial = false;

    /// Sums the weights of the fields that only one side has. Both must be sorted.
    std::uint64_t distance(std::span<const Fingerprint> a, std::span<const Fingerprint> b) const;
  };

  static std::vector<Fingerprint> fingerprints_of(std::span<const Field> fields);
  Result<std::vector<Field>> fields_at(std::string_view address);
  Result<Kind> load(const std::string& prefix);

  Store& store_;
  std::unordered_map<std::string, Kind> kinds_;
};

}  // namespace stoker::cache
