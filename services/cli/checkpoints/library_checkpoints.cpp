#include "services/cli/checkpoints/library_checkpoints.h"

#include <algorithm>
#include <regex>

#include "common/json.h"
#include "common/text.h"
#include "services/client/model/zip_archive.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"

namespace stoker::checkpoint {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kListName = "stoker-files.json";
constexpr uint64_t kListVersion = 1;
constexpr Bytes kLargestList = mebibytes(64);
constexpr Bytes kChunk = mebibytes(4);

struct ListedFile {
  Path path;
  std::optional<uint64_t> size;
  std::optional<uint32_t> crc;
  bool is_staged = false;  ///< The stager writes it, after the list.
};

/// Returns nothing while the library is still saving.
Result<std::optional<std::vector<ListedFile>>> read_list(const Path& folder) try {
  STOKER_ASSIGN(const std::string text,
                read_file(local_file_system(), folder / kListName, kLargestList));
  const Json list = Json::parse(text);
  if (list.at("version").get<uint64_t>() > kListVersion) {
    return fail(Code::kUnsupported, "{} is of a newer format; upgrade Stoker", folder / kListName);
  }
  if (list.at("files").is_null()) {
    return std::nullopt;
  }
  std::vector<ListedFile> files;
  for (const auto& [name, facts] : list["files"].get_ref<const Json::object_t&>()) {
    if (const Path within = Path(name).lexically_normal();
        within.empty() || within.is_absolute() || *within.begin() == "..") {
      return fail(Code::kCorrupt, "{} names a file outside its folder", folder / kListName);
    }
    files.push_back(
        {folder / name,
         facts.contains("size") ? std::optional(facts["size"].get<uint64_t>()) : std::nullopt,
         facts.contains("crc32") ? std::optional(facts["crc32"].get<uint32_t>()) : std::nullopt,
         facts.empty() || facts.value("staged", false)});
  }
  return files;
} catch (const Json::exception&) {
  return fail(Code::kCorrupt, "{} is damaged", folder / kListName);
}

bool has_archive_name(const Path& path) {
  const std::string name = lower_case(path.filename().native());
  return std::ranges::any_of(std::array{".pt", ".pth", ".ckpt", ".pth.tar"},
                             [&](const char* each) { return name.ends_with(each); });
}

/// Whether it is a plain pickle, as `torch.save` once wrote, or an archive with its CRCs left out.
bool lacks_checksums(const Path& path) {
  if (const auto archive = model::ZipArchive::open(path)) {
    return std::ranges::all_of(archive->members(),
                               [](const auto& each) { return each.second.crc == 0; });
  }
  std::array<std::byte, 1> first{};
  const auto file = local_file_system().open(path, OpenMode::kRead, Caching::kBuffered);
  return file && (*file)->read_at(0, first) && first[0] == std::byte{0x80};
}

void inspect_listed_folder(Step& step) {
  const auto list = read_list(step.path);
  if (!list) {
    const bool is_damaged =
        list.error().code == Code::kCorrupt || list.error().code == Code::kUnsupported;
    step.status = is_damaged ? StepStatus::kDamaged : StepStatus::kUnreadable;
    step.problem = list.error();
    return;
  }
  step.status = *list ? StepStatus::kCommitted : StepStatus::kIncomplete;
  for (const ListedFile& file : list->value_or(std::vector<ListedFile>())) {
    const Result<FileInfo> info = local_file_system().info(file.path);
    if (!info && (info.error().code != Code::kNotFound || !file.is_staged)) {
      const bool is_missing = info.error().code == Code::kNotFound;
      step.status = is_missing ? StepStatus::kDamaged : StepStatus::kUnreadable;
      step.problem = is_missing ? fail(Code::kCorrupt, "{} is missing", file.path) : info.error();
      return;
    }
    if (!info) {
      step.status = StepStatus::kIncomplete;
    } else if (file.path.filename() != kManifestName) {
      step.size += info->size;
    } else if (const auto manifest = read_manifest(local_file_system(), file.path.parent_path())) {
      step.size += {manifest->size};
    }
  }
}

std::optional<Step> inspect(const Path& path, bool is_named) {
  FileSystem& files = local_file_system();
  const Result<FileInfo> info = files.info(path);
  const Result<FileInfo> dated = info && info->is_directory ? files.info(path / kListName) : info;
  if (!dated || !(info->is_directory || is_named || has_archive_name(path))) {
    return std::nullopt;
  }
  Step found{.path = path,
             .save = {.step = kNoNumber, .saved_at = dated->modified_at},
             .is_link = info->is_link};
  if (info->is_directory) {
    inspect_listed_folder(found);
  } else {
    found.status = lacks_checksums(path) ? StepStatus::kForeign : StepStatus::kCommitted;
    found.size = info->size;
  }
  // These are names such as "checkpoint-500", "global_step500" and "epoch=0-step=500.ckpt".
  static const std::regex kNumber(R"((?:step[=_-]?|^checkpoint[_-])(\d{1,18}))");
  const std::string name = path.filename();
  if (std::smatch match; std::regex_search(name, match, kNumber)) {
    found.save.step = std::stoll(match[1]);
  }
  return found;
}

Status verify_archive(const Path& path, const Progress& progress) {
  const auto archive = model::ZipArchive::open(path);
  if (!archive) {
    return archive.error().code == Code::kCorrupt
               ? fail(Code::kCorrupt, "it is truncated, or is not from torch.save")
               : archive.error();
  }
  std::vector<std::byte> chunk(kChunk.count);
  for (const auto& [name, member] : archive->members()) {
    STOKER_ASSIGN(model::ZipArchive::Reader reader, archive->reader(name));
    for (uint64_t left = member.size.count; left > 0;) {
      const uint64_t size = std::min(left, kChunk.count);
      STOKER_TRY(reader.read(std::span(chunk).first(size)));
      progress({size});
      left -= size;
    }
    STOKER_TRY(reader.finish());
  }
  return {};
}

Status verify_whole_file(const Path& path, uint32_t expected, const Progress& progress) {
  STOKER_ASSIGN(const auto file,
                local_file_system().open(path, OpenMode::kRead, Caching::kBuffered));
  std::vector<std::byte> chunk(kChunk.count);
  uint32_t crc = 0;
  for (uint64_t offset = 0;; offset += chunk.size()) {
    STOKER_ASSIGN(const size_t size, file->read_at(offset, chunk));
    crc = crc32(std::span(chunk).first(size), crc);
    progress({size});
    if (size < chunk.size()) {
      return crc == expected ? Status() : fail(Code::kCorrupt, "it fails its checksum");
    }
  }
}

Status verify_inner_checkpoint(const Path& folder, const Progress& progress) {
  STOKER_ASSIGN(const std::optional<Step> step, find_stored_step(local_file_system(), folder));
  if (!step || !step->readable()) {
    return step && step->problem ? *step->problem : fail(Code::kCorrupt, "it is not whole");
  }
  STOKER_ASSIGN(const auto snapshot, Snapshot::open(local_file_system(), *step, std::nullopt));
  const std::vector<Error> problems = snapshot->verify(progress);
  return problems.empty() ? Status() : problems.front();
}

Status verify_listed(const ListedFile& file, const Progress& progress) {
  STOKER_ASSIGN(const FileInfo info, local_file_system().info(file.path));
  if (file.size && *file.size != info.size.count) {
    return fail(Code::kCorrupt, "it has {} bytes, and was saved with {}", info.size.count,
                *file.size);
  }
  if (file.crc) {
    return verify_whole_file(file.path, *file.crc, progress);
  }
  if (file.path.filename() == kManifestName) {
    return verify_inner_checkpoint(file.path.parent_path(), progress);
  }
  const bool is_archive =
      !file.size || has_archive_name(file.path) || file.path.extension() == ".bin";
  return is_archive ? verify_archive(file.path, progress) : Status();
}

}  // namespace

Result<std::vector<Step>> find_library_checkpoints(const Path& path) {
  STOKER_ASSIGN(const Path resolved, canonical_path(path));
  if (std::optional<Step> itself = inspect(resolved, /*is_named=*/true)) {
    return std::vector{*std::move(itself)};
  }
  STOKER_ASSIGN(const std::vector<std::string> names, local_file_system().list(resolved));
  std::vector<Step> found;
  for (const std::string& name : names) {
    if (auto each = name.starts_with('.') ? std::nullopt : inspect(resolved / name, false)) {
      found.push_back(*std::move(each));
    }
  }
  std::ranges::stable_sort(found, std::greater(), [](const Step& each) {
    return std::pair(each.save.saved_at, each.save.step);
  });
  return found;
}

std::vector<Error> verify_library_checkpoint(const Path& path, const Progress& progress) {
  std::vector<ListedFile> files = {{.path = path}};
  if (const auto info = local_file_system().info(path); info && info->is_directory) {
    const auto list = read_list(path);
    if (!list || !*list) {
      return {list ? fail(Code::kNotFound, "{} is being saved again", path) : list.error()};
    }
    files = **list;
  }
  std::vector<Error> problems;
  for (const ListedFile& file : files) {
    if (const Status verified = verify_listed(file, progress); !verified) {
      problems.push_back(within(file.path.native(), verified.error()));
    }
  }
  return problems;
}

Status remove_library_checkpoint(const Step& step) {
  FileSystem& files = local_file_system();
  if (!step.is_link && files.info(step.path / kListName)) {
    const std::string unfinished = Json{{"version", kListVersion}, {"files", nullptr}}.dump();
    STOKER_TRY(files.replace(step.path / kListName, bytes_of(unfinished), Durability::kSynced));
  }
  STOKER_TRY(files.remove(step.path));
  return files.sync_directory(step.path.parent_path());
}

}  // namespace stoker::checkpoint
