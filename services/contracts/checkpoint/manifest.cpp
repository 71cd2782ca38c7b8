#include "services/contracts/checkpoint/manifest.h"

#include <algorithm>
#include <array>

#include "common/digest.h"
#include "common/json.h"
#include "common/text.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kManifestFormat = "stoker-checkpoint";
constexpr std::string_view kIndexFormat = "stoker-checkpoint-part";
constexpr std::string_view kRewindsFormat = "stoker-checkpoint-rewinds";
constexpr std::string_view kItemsField = R"(,"items":[)";
constexpr Bytes kMaxManifestSize = mebibytes(1);
constexpr Bytes kMaxIndexSize = gibibytes(1);
constexpr int kMaxDepth = 8;
constexpr uint32_t kFirstVersion = 1;
constexpr uint32_t kSplitVersion = 2;

/// Says that a document is invalid. The decoders catch it along with the JSON library's own
/// exceptions, so it never leaves this file.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A document starts with the checksum of the rest of its text.
std::string checksum_prefix(std::string_view rest) {
  return fmt::format(R"({{"crc32":"{:08x}",)", crc32(rest));
}

Json header(std::string_view format, const SaveInfo& save, bool is_split) {
  Json json = {{"format", format},         {"version", is_split ? kSplitVersion : kFirstVersion},
               {"attempt", save.attempt},  {"sequence", save.sequence},
               {"step", save.step},        {"world_size", save.world_size},
               {"saved_at", save.saved_at}};
  add_quality(save.quality, json);
  return json;
}

Json encode(const Payload& payload) { return {payload.offset, payload.size, payload.crc}; }

Json encode(const Item& item, const Record& record) {
  Json json = {{"key", item.key},
               {"kind", to_string(item.kind)},
               {"record", {record.offset, record.length}},
               {"payload", encode(record.payload)}};
  if (item.is_tensor()) {
    json["dtype"] = item.dtype->name;
    json["shape"] = item.shape;
    json["device"] = item.device;
    if (!item.loads_as.empty()) {
      json["loads_as"] = item.loads_as;
    }
    if (item.piece != Box::whole(item.shape)) {
      json["offsets"] = item.piece.offsets;
      json["sizes"] = item.piece.sizes;
    }
  }
  if (item.per_rank) {
    json["per_rank"] = true;
  }
  if (item.holder) {
    json["holder"] = *item.holder;
  }
  if (item.alias_of) {
    json["alias_of"] = *item.alias_of;
  }
  if (item.optimizer) {
    json["optimizer"] = *item.optimizer;
  }
  if (record.has_nan) {
    json["nan"] = true;
  }
  if (record.file != 0) {
    json["file"] = record.file;
  }
  for (const auto& element : item.path) {
    std::visit([&](const auto& value) { json["path"].push_back(value); }, element);
  }
  return json;
}

std::string digest_placement(const std::vector<Item>& items, const Layout& layout, size_t files) {
  std::string fields;
  const auto add = [&](auto... numbers) {
    const std::array words{static_cast<uint64_t>(numbers)...};
    fields += text_of(std::as_bytes(std::span(words)));
  };
  const auto add_text = [&](std::string_view text) {
    add(text.size());
    fields += text;
  };
  add(files);
  for (size_t i = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    const Record& record = layout.records[i];
    add_text(item.key);
    add(item.kind, item.per_rank, item.holder.value_or(UINT32_MAX),
        item.optimizer.value_or(UINT32_MAX), record.has_nan, item.path.size());
    for (const auto& element : item.path) {
      const auto* name = std::get_if<std::string>(&element);
      add(element.index());
      name != nullptr ? add_text(*name) : add(std::get<int64_t>(element));
    }
    if (item.is_tensor()) {
      add_text(item.dtype->name);
      add_text(item.loads_as);
      add(record.file, record.offset, record.length, item.shape.size());
      for (size_t axis = 0; axis < item.shape.size(); ++axis) {
        add(item.shape[axis], item.piece.offsets[axis], item.piece.sizes[axis]);
      }
    }
  }
  return Digest::of(fields).hex();
}

/// Reads a whole number that must be neither negative nor too large for `T`.
template <class T>
T natural(const Json& json) {
  if (!json.is_number_unsigned()) {
    throw Malformed("a number is out of range");
  }
  return json.get<T>();
}

Shape decode_shape(const Json& json) {
  Shape shape;
  for (const Json& size : json.get_ref<const Json::array_t&>()) {
    shape.push_back(natural<int64_t>(size));
  }
  return shape;
}

Payload decode_payload(const Json& json) {
  return {natural<uint64_t>(json.at(0)), natural<uint64_t>(json.at(1)),
          natural<uint32_t>(json.at(2))};
}

void decode_item(const Json& json, Part& part) {
  const Result<Kind> kind = parse_kind(json.at("kind").get<std::string>());
  if (!kind) {
    throw Malformed(kind.error().message);
  }
  Item item{.key = json.at("key").get<std::string>(), .kind = *kind};
  if (item.is_tensor()) {
    item.dtype = find_dtype(json.at("dtype").get<std::string>());
    item.shape = decode_shape(json.at("shape"));
    item.device = json.at("device").get<std::string>();
    item.loads_as = json.value("loads_as", "");
    item.piece = json.contains("sizes")
                     ? Box{decode_shape(json.at("offsets")), decode_shape(json.at("sizes"))}
                     : Box::whole(item.shape);
  }
  item.per_rank = json.value("per_rank", false);
  if (json.contains("holder")) {
    item.holder = natural<uint32_t>(json.at("holder"));
  }
  if (json.contains("alias_of")) {
    item.alias_of = natural<uint32_t>(json.at("alias_of"));
  }
  if (json.contains("optimizer")) {
    item.optimizer = natural<uint32_t>(json.at("optimizer"));
  }
  for (const Json& element : json.value("path", Json::array())) {
    if (element.is_number_integer()) {
      item.path.emplace_back(element.get<int64_t>());
    } else {
      item.path.emplace_back(element.get<std::string>());
    }
  }
  const Json& record = json.at("record");
  part.layout.records.push_back({natural<uint64_t>(record.at(0)), natural<uint64_t>(record.at(1)),
                                 decode_payload(json.at("payload")), json.value("nan", false),
                                 json.contains("file") ? natural<uint32_t>(json.at("file")) : 0});
  part.items.push_back(std::move(item));
}

/// Parses and checks a document. Each element of "items" goes to `on_item` as it is parsed and is
/// then dropped, so that a large index is never all in memory as JSON.
template <class OnItem>
Result<Json> parse(std::string_view text, std::string_view format, const OnItem& on_item) {
  text = trim(text);
  const size_t prefix_size = checksum_prefix("").size();
  const bool intact =
      text.size() > prefix_size && text.starts_with(checksum_prefix(text.substr(prefix_size)));
  std::optional<std::string> bad_item;
  Json json = Json::parse(text, [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kMaxDepth) {
      throw Malformed("it is nested too deeply");
    }
    if (depth != 2 || event != Json::parse_event_t::object_end) {
      return true;
    }
    try {
      on_item(value);
    } catch (const std::exception& problem) {
      // Report it only after the version check, since a newer format is the better explanation.
      bad_item = problem.what();
    }
    return false;
  });
  if (const auto version = natural<uint64_t>(json.at("version")); version > kFormatVersion) {
    return fail(Code::kUnsupported,
                "its format is version {}, and this Stoker reads up to version {}; upgrade Stoker",
                version, kFormatVersion);
  }
  if (!intact || json.at("format").get<std::string>() != format) {
    throw Malformed("its checksum does not match");
  }
  if (bad_item) {
    throw Malformed(*bad_item);
  }
  return json;
}

SaveInfo decode_save(const Json& json) {
  SaveInfo save{json.at("attempt").get<std::string>(),  natural<uint64_t>(json.at("sequence")),
                natural<int64_t>(json.at("step")),      natural<uint32_t>(json.at("world_size")),
                natural<uint64_t>(json.at("saved_at")), quality_in(json)};
  if (!is_attempt(save.attempt) || save.world_size == 0 || save.world_size > kMaxWorldSize) {
    throw Malformed("its attempt or world size is invalid");
  }
  return save;
}

std::vector<DataFile> decode_files(const Json& index) {
  if (!index.contains("files")) {
    return one_data_file(natural<uint64_t>(index.at("size")),
                         natural<uint32_t>(index.at("file_crc32")));
  }
  const Json& list = index.at("files");
  std::vector<DataFile> files;
  for (const Json& file : list.get_ref<const Json::array_t&>()) {
    files.push_back({file.at(0).get<std::string>(), natural<uint64_t>(file.at(1)),
                     natural<uint32_t>(file.at(2))});
    const std::optional<SplitSuffix> name = SplitSuffix::parse(files.back().suffix);
    if (!name || name->number != files.size() || name->count != list.size()) {
      throw Malformed("the name of a data file is invalid");
    }
  }
  if (files.size() < 2) {
    throw Malformed("it lists too few data files");
  }
  return files;
}

Status check_layout(const Part& part) {
  if (const Status valid = validate(part.items); !valid) {
    return fail(Code::kCorrupt, "{}", valid.error().message);
  }
  const auto inside = [](const Payload& inner, uint64_t begin, uint64_t end) {
    return begin <= inner.offset && inner.offset <= end && inner.size <= end - inner.offset;
  };
  const auto is_in_file = [&](const Payload& run, uint32_t file) {
    return file < part.files.size() && inside(run, 0, std::min(part.files[file].size, kMaxBytes));
  };
  for (size_t i = 0; i < part.items.size(); ++i) {
    const Item& item = part.items[i];
    const Record& record = part.layout.records[i];
    if (!is_in_file({record.offset, record.length}, record.file) ||
        !inside(record.payload, record.offset, record.offset + record.length) ||
        (item.is_tensor() && record.payload.size != item.tensor_bytes())) {
      return fail(Code::kCorrupt, "the record of '{}' does not fit it or its file", item.key);
    }
  }
  if (!is_in_file(part.layout.structure, 0)) {
    return fail(Code::kCorrupt, "the structure does not fit its file");
  }
  return {};
}

std::string with_checksum(const Json& json) {
  const std::string rest = json.dump().substr(1);
  return checksum_prefix(rest) + rest + "\n";
}

Error damaged(const std::exception& problem) {
  return fail(Code::kCorrupt, "it is damaged ({})",
              printable(std::string_view(problem.what()).substr(0, 120)));
}

/// Checks all of an index's text, and parses only what comes before its items.
Result<Part> decode_index_header(std::string_view text) {
  text = trim(text);
  const std::string_view rest = text.substr(std::min(checksum_prefix("").size(), text.size()));
  const size_t items_at = rest.rfind(kItemsField);
  if (items_at == std::string_view::npos || !text.starts_with(checksum_prefix(rest))) {
    return decode_index(text);
  }
  const std::string head = std::string(rest.substr(0, items_at)) + "}";
  return decode_index(checksum_prefix(head) + head);
}

template <class Decode>
auto read_document(FileSystem& files, const Path& path, Bytes limit, const Decode& decode)
    -> decltype(decode("")) {
  const Result<std::string> text = with_retries([&] { return read_file(files, path, limit); });
  if (!text) {
    const Result<FileInfo> info =
        text.error().code == Code::kInvalidArgument ? files.info(path) : text.error();
    return info && info->size > limit ? Error{Code::kCorrupt, text.error().message} : text.error();
  }
  auto document = decode(*text);
  if (!document) {
    return within(path.native(), document.error());
  }
  return document;
}

}  // namespace

std::vector<DataFile> one_data_file(uint64_t size, uint32_t crc) {
  return {{std::string(kDataSuffix), size, crc}};
}

std::string encode_index(const SaveInfo& save, uint32_t rank, const std::vector<Item>& items,
                         const Layout& layout, const std::vector<DataFile>& files) {
  const bool is_split = files.size() > 1;
  Json json = header(kIndexFormat, save, is_split);
  json["rank"] = rank;
  json["size"] = layout.size;
  if (is_split) {
    for (const DataFile& file : files) {
      json["files"].push_back({file.suffix, file.size, file.crc});
    }
  } else {
    json["file_crc32"] = files.front().crc;
  }
  json["structure"] = encode(layout.structure);
  json["placement"] = digest_placement(items, layout, files.size());
  std::string rest = json.dump().substr(1);
  rest.pop_back();
  rest += kItemsField;
  for (size_t i = 0; i < items.size(); ++i) {
    rest.append(i == 0 ? "" : ",").append(encode(items[i], layout.records[i]).dump());
  }
  rest += "]}";
  return checksum_prefix(rest) + rest + "\n";
}

std::string encode_manifest(const Manifest& manifest) {
  Json json = header(kManifestFormat, manifest.save, manifest.has_split_parts);
  json["size"] = manifest.size;
  json["metadata_crc32"] = manifest.metadata_crc;
  if (manifest.nans.is_known) {
    json["nan_keys"] = manifest.nans.keys;
    json["diverged"] = manifest.nans.has_diverged;
  }
  return with_checksum(json);
}

std::string encode_rewinds(const std::vector<Rewind>& rewinds) {
  Json json = {{"format", kRewindsFormat}, {"version", kFirstVersion}, {"rewinds", Json::array()}};
  for (const Rewind& rewind : rewinds) {
    json["rewinds"].push_back({rewind.step, rewind.at, rewind.attempt});
  }
  return with_checksum(json);
}

Result<Part> decode_index(std::string_view text) try {
  Part part;
  STOKER_ASSIGN(const Json json,
                parse(text, kIndexFormat, [&](const Json& item) { decode_item(item, part); }));
  part.save = decode_save(json);
  part.rank = natural<uint32_t>(json.at("rank"));
  part.layout.size = natural<uint64_t>(json.at("size"));
  part.layout.structure = decode_payload(json.at("structure"));
  part.files = decode_files(json);
  part.placement = json.value("placement", "");
  STOKER_TRY(check_layout(part));
  return part;
} catch (const std::bad_alloc&) {
  return fail(Code::kOutOfMemory, "there is no memory to read it");
} catch (const std::exception& problem) {
  return damaged(problem);
}

Result<Manifest> decode_manifest(std::string_view text) try {
  STOKER_ASSIGN(const Json json, parse(text, kManifestFormat, [](const Json&) {}));
  Manifest manifest{decode_save(json), natural<uint64_t>(json.at("size")),
                    natural<uint32_t>(json.at("metadata_crc32"))};
  for (const Json& key : json.value("nan_keys", Json::array())) {
    manifest.nans.keys.push_back(natural<uint32_t>(key));
  }
  std::ranges::sort(manifest.nans.keys);
  manifest.has_split_parts = json.at("version") == kSplitVersion;
  manifest.nans.is_known = json.contains("nan_keys");
  manifest.nans.has_diverged = !manifest.nans.keys.empty() && json.value("diverged", false);
  return manifest;
} catch (const std::bad_alloc&) {
  return fail(Code::kOutOfMemory, "there is no memory to read it");
} catch (const std::exception& problem) {
  return damaged(problem);
}

Result<std::vector<Rewind>> decode_rewinds(std::string_view text) try {
  STOKER_ASSIGN(const Json json, parse(text, kRewindsFormat, [](const Json&) {}));
  std::vector<Rewind> rewinds;
  for (const Json& rewind : json.at("rewinds")) {
    rewinds.push_back({natural<int64_t>(rewind.at(0)), natural<uint64_t>(rewind.at(1)),
                       rewind.at(2).get<std::string>()});
  }
  return rewinds;
} catch (const std::exception& problem) {
  return damaged(problem);
}

std::string encode_document(std::string_view format, Json fields) {
  fields["format"] = format;
  fields["version"] = kFirstVersion;
  return with_checksum(fields);
}

Status decode_document(std::string_view text, std::string_view format,
                       const std::function<void(const Json&)>& take) try {
  STOKER_ASSIGN(const Json json, parse(text, format, [](const Json&) {}));
  take(json);
  return {};
} catch (const std::bad_alloc&) {
  return fail(Code::kOutOfMemory, "there is no memory to read it");
} catch (const std::exception& problem) {
  return damaged(problem);
}

Result<Manifest> read_manifest(FileSystem& files, const Path& step_directory) {
  return read_document(files, step_directory / kManifestName, kMaxManifestSize, decode_manifest);
}

Result<Part> read_index(FileSystem& files, const Path& path) {
  return read_document(files, path, kMaxIndexSize, decode_index);
}

Result<Part> read_index(FileSystem& files, const Path& step_directory, const SaveInfo& save,
                        uint32_t rank, IndexDetail detail) {
  const Path path = step_directory / part_file_name(save, rank, kIndexSuffix);
  Result<Part> part = read_document(
      files, path, kMaxIndexSize, detail == IndexDetail::kAll ? decode_index : decode_index_header);
  STOKER_TRY(part);
  if (!part->save.same_save(save) || part->rank != rank ||
      part->save.world_size != save.world_size) {
    return fail(Code::kCorrupt, "{} belongs to another save", path);
  }
  return part;
}

}  // namespace stoker::checkpoint
