#include "cache_service/requests/explainer.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

namespace stoker::cache {
namespace {

constexpr std::size_t kMostCandidates = 100'000;
constexpr std::size_t kMostFingerprints = 4'000'000;

/// Returns the address up to and including its last slash, or its namespace if it has no slash.
std::string_view kind_of(std::string_view address) {
  const std::size_t slash = address.rfind('/');
  return address.substr(0, (slash != std::string_view::npos ? slash : address.find(':')) + 1);
}

/// Returns `fields` less `others`, where each of `others` cancels at most one equal field.
std::vector<const Field*> without(std::span<const Field> fields, std::span<const Field> others) {
  std::multiset<std::pair<std::string_view, std::string_view>> left;
  for (const Field& other : others) {
    left.emplace(other.name, other.value);
  }
  std::vector<const Field*> rest;
  for (const Field& field : fields) {
    if (const auto equal = left.find({field.name, field.value}); equal != left.end()) {
      left.erase(equal);
    } else {
      rest.push_back(&field);
    }
  }
  return rest;
}

std::uint32_t name_of(std::uint64_t fingerprint) {
  return static_cast<std::uint32_t>(fingerprint >> 32U);
}

}  // namespace

std::vector<Difference> compare(std::span<const Field> wanted, std::span<const Field> stored) {
  std::vector<Difference> differences;
  std::map<std::string_view, std::deque<std::size_t>> unpaired;
  for (const Field* field : without(wanted, stored)) {
    unpaired[field->name].push_back(differences.size());
    differences.push_back({field->name, field->value, {}});
  }
  for (const Field* field : without(stored, wanted)) {
    if (auto& open = unpaired[field->name]; open.empty()) {
      differences.push_back({field->name, {}, field->value});
    } else {
      differences[open.front()].stored = field->value;
      open.pop_front();
    }
  }
  return differences;
}

Result<Explanation> Explainer::explain(const Miss& miss) {
  const std::string prefix(kind_of(miss.address));
  if (!kinds_.contains(prefix)) {
    STOKER_ASSIGN(Kind loaded, load(prefix));
    kinds_.emplace(prefix, std::move(loaded));
  }
  const Kind& kind = kinds_.at(prefix);
  const auto wanted = decode_fields(miss.fields).value_or(std::vector<Field>{});
  const auto fingerprints = fingerprints_of(wanted);
  const auto missed = static_cast<Stamp>(Duration(miss.at.time_since_epoch()).count());

  const Candidate* nearest = nullptr;
  std::uint64_t least = 0;
  for (const Candidate& candidate : kind.candidates) {
    if (candidate.created > missed || candidate.address == miss.address) {
      continue;
    }
    const std::uint64_t distance = kind.distance(fingerprints, candidate.fingerprints);
    if (nearest == nullptr || distance < least ||
        (distance == least && candidate.created > nearest->created)) {
      nearest = &candidate;
      least = distance;
    }
  }

  Explanation explanation;
  explanation.partial = kind.partial;
  if (nearest != nullptr) {
    STOKER_ASSIGN(const auto stored, fields_at(nearest->address));
    explanation.nearest = key_at(nearest->address).name;
    explanation.differences = compare(wanted, stored);
    explanation.reordered = explanation.differences.empty() && wanted != stored;
  }
  return explanation;
}

std::uint64_t Explainer::Kind::distance(std::span<const Fingerprint> a,
                                        std::span<const Fingerprint> b) const {
  std::vector<Fingerprint> unshared;
  std::ranges::set_symmetric_difference(a, b, std::back_inserter(unshared));
  std::uint64_t total = 0;
  for (const Fingerprint fingerprint : unshared) {
    const auto weight = weights.find(name_of(fingerprint));
    total += weight != weights.end() ? weight->second : 1;
  }
  return total;
}

std::vector<Explainer::Fingerprint> Explainer::fingerprints_of(std::span<const Field> fields) {
  const std::hash<std::string> hash;
  std::vector<Fingerprint> fingerprints;
  fingerprints.reserve(fields.size());
  for (const Field& field : fields) {
    fingerprints.push_back(hash(field.name) << 32U | static_cast<std::uint32_t>(hash(field.value)));
  }
  std::ranges::sort(fingerprints);
  return fingerprints;
}

Result<std::vector<Field>> Explainer::fields_at(std::string_view address) {
  STOKER_ASSIGN(const std::string encoded, store_.fields(address));
  return decode_fields(encoded).value_or(std::vector<Field>{});
}

Result<Explainer::Kind> Explainer::load(const std::string& prefix) {
  Kind kind;
  STOKER_TRY(store_.scan(prefix, [&](std::string_view address, const Entry& entry) {
    if (entry.fields_size > Bytes{} && kind_of(address) == prefix) {
      kind.candidates.push_back({std::string(address), entry.created, {}});
    }
    kind.partial = kind.candidates.size() == kMostCandidates;
    return address.starts_with(prefix) && !kind.partial;
  }));

  // If there are too many to load, keep the newest, which are the likeliest to resemble a miss.
  std::ranges::sort(kind.candidates, std::greater{}, &Candidate::created);
  std::vector<Fingerprint> all;
  std::size_t loaded = 0;
  for (; loaded < kind.candidates.size() && all.size() < kMostFingerprints; ++loaded) {
    Candidate& candidate = kind.candidates[loaded];
    STOKER_ASSIGN(const auto fields, fields_at(candidate.address));
    candidate.fingerprints = fingerprints_of(fields);
    all.insert(all.end(), candidate.fingerprints.begin(), candidate.fingerprints.end());
  }
  kind.partial = kind.partial || loaded < kind.candidates.size();
  kind.candidates.resize(loaded);

  // A name's weight is its number of distinct values, divided by how often it occurs in a key.
  // Without that division, a name that repeats within each key would weigh more although it tells
  // keys apart no better.
  std::unordered_map<std::uint32_t, std::uint64_t> uses;
  std::unordered_map<std::uint32_t, std::uint64_t> keys;
  for (const Candidate& candidate : kind.candidates) {
    for (std::size_t i = 0; i < candidate.fingerprints.size(); ++i) {
      const std::uint32_t name = name_of(candidate.fingerprints[i]);
      ++uses[name];
      keys[name] += i == 0 || name_of(candidate.fingerprints[i - 1]) != name ? 1 : 0;
    }
  }
  std::ranges::sort(all);
  all.erase(std::unique(all.begin(), all.end()), all.end());
  for (const Fingerprint fingerprint : all) {
    ++kind.weights[name_of(fingerprint)];
  }
  for (auto& [name, weight] : kind.weights) {
    weight = std::max<std::uint64_t>(1, weight * keys[name] / uses[name]);
  }
  return kind;
}

}  // namespace stoker::cache
