#include "services/contracts/checkpoint/settled_steps.h"

#include "common/json.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

constexpr Bytes kMaxSettledSize = mebibytes(64);
constexpr size_t kMostSettledSteps = size_t{1} << 24U;
constexpr std::string_view kSettledFormat = "stoker-checkpoint-settled";

/// The steps are stored as runs, each with its first step, its stride and its length.
std::string encode_settled_steps(const SettledSteps& settled) {
  nlohmann::json runs = nlohmann::json::array();
  for (std::span rest = settled.numbers; !rest.empty();) {
    const int64_t stride = rest.size() > 1 ? rest[1] - rest[0] : 1;
    size_t count = 1;
    while (count < rest.size() && rest[count] - rest[count - 1] == stride) {
      ++count;
    }
    runs.push_back({rest[0], stride, count});
    rest = rest.subspan(count);
  }
  return encode_document(
      kSettledFormat,
      {{"owner", settled.owner}, {"newest_at", settled.newest_at}, {"steps", runs}});
}

Result<SettledSteps> decode_settled_steps(std::string_view text) {
  SettledSteps settled;
  STOKER_TRY(decode_document(text, kSettledFormat, [&](const nlohmann::json& json) {
    settled = {json.at("owner").get<std::string>(), json.at("newest_at").get<uint64_t>()};
    std::vector<int64_t>& numbers = settled.numbers;
    for (const nlohmann::json& run : json.at("steps")) {
      auto [next, stride, left] = run.get<std::array<uint64_t, 3>>();
      for (; left > 0; --left, next += stride) {
        if (!std::in_range<int64_t>(next) || numbers.size() == kMostSettledSteps ||
            (!numbers.empty() && std::cmp_less_equal(next, numbers.back()))) {
          throw std::runtime_error("its steps are out of order, or too many");
        }
        numbers.push_back(static_cast<int64_t>(next));
      }
    }
  }));
  return settled;
}

Path settled_path(const Path& directory) { return directory / kControlName / "settled.json"; }

/// Returns nothing if there is no record, and no steps if it cannot be used. It fails only if going
/// on without the record would fail too.
Result<std::optional<SettledSteps>> find_record(FileSystem& files, const Path& directory) {
  const Result<std::string> text =
      with_retries([&] { return read_file(files, settled_path(directory), kMaxSettledSize); });
  Result<SettledSteps> settled = text ? decode_settled_steps(*text) : text.error();
  if (settled) {
    return *std::move(settled);
  }
  switch (settled.error().code) {
    case Code::kNotFound:
      return std::nullopt;
    case Code::kOutage:
    case Code::kCancelled:
      return settled.error();
    default:
      return SettledSteps();
  }
}

Status remove_record(FileSystem& files, const Path& directory) {
  STOKER_TRY(files.remove(settled_path(directory)));
  return files.sync_directory(directory / kControlName);
}

}  // namespace

Result<SettledSteps> read_settled_steps(FileSystem& files, const Path& directory,
                                        std::string_view owner) {
  STOKER_ASSIGN(std::optional<SettledSteps> found, find_record(files, directory));
  return found && found->owner == owner ? *std::move(found) : SettledSteps();
}

Status write_settled_steps(FileSystem& files, const Path& directory, const SettledSteps& settled) {
  return files.replace(settled_path(directory), bytes_of(encode_settled_steps(settled)),
                       Durability::kSynced);
}

Status unsettle(FileSystem& files, const Path& directory, int64_t step) {
  STOKER_ASSIGN(const std::optional<SettledSteps> found, find_record(files, directory));
  const bool is_unaffected = !found || (!found->numbers.empty() && found->numbers.back() < step);
  return is_unaffected ? Status() : remove_record(files, directory);
}

// Releases that know nothing of the record may have saved any step since, but only as the owner.
Status pass_on_settled_steps(FileSystem& files, const Path& directory, std::string_view owner,
                             const std::string& successor) {
  STOKER_ASSIGN(std::optional<SettledSteps> found, find_record(files, directory));
  if (!found) {
    return {};
  }
  if (found->numbers.empty() || found->owner != owner) {
    return remove_record(files, directory);
  }
  found->owner = successor;
  return write_settled_steps(files, directory, *found);
}

}  // namespace stoker::checkpoint
