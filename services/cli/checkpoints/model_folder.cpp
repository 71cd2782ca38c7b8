#include "services/cli/checkpoints/model_folder.h"

#include <algorithm>

#include "common/json.h"

namespace stoker::checkpoint {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kConfigName = "config.json";
constexpr Bytes kLargestCopy = mebibytes(512);

/// Whether a file is a config, a tokenizer's data or a model's own code, and not its weights.
bool describes_model(const std::string& name) {
  constexpr std::array kEndings = {".json",  ".txt", ".model", ".jinja",   ".py",
                                   ".codes", ".spm", ".bpe",   ".tiktoken"};
  return std::ranges::any_of(kEndings, [&](const char* each) { return name.ends_with(each); }) &&
         !name.ends_with(".index.json") && name != "trainer_state.json" &&
         !name.starts_with("stoker") && !name.starts_with('.');
}

/// Whether `from_pretrained` will tie this weight to the embedding again. It knows nothing of ties
/// that a script made by itself, so those weights are written twice.
bool is_tied_on_loading(const Json& config, const Item& item) {
  if (!config.is_object() || item.shape.empty()) {
    return false;
  }
  const Json& text = config.contains("text_config") ? config["text_config"] : config;
  const auto ties = [](const Json& each) {
    return each.is_object() && each.value("tie_word_embeddings", Json(true)) == true;
  };
  return ties(config) && ties(text) && text.value("vocab_size", Json()) == item.shape[0];
}

/// Has the config name the widest of the weights' data types, since `from_pretrained` converts them
/// all to that. Returns whether it named another.
bool update_dtype(Json& config, std::span<const Item* const> tensors) {
  const Dtype* widest = nullptr;
  for (const Item* item : tensors) {
    if (item->dtype->name.find("float") != std::string_view::npos &&
        (widest == nullptr || item->dtype->size > widest->size)) {
      widest = item->dtype;
    }
  }
  bool has_changed = false;
  for (const char* field : {"dtype", "torch_dtype"}) {
    if (widest != nullptr && config.contains(field) && config[field] != widest->name) {
      config[field] = widest->name;
      has_changed = true;
    }
  }
  return has_changed;
}

/// Fails if the prefix leaves more than a weight's name in its module. `from_pretrained` would find
/// none of its weights, and only warn.
Status check_prefix(const Item& first, const std::string& prefix) {
  const std::string name = first.key.substr(prefix.size());
  if (name.starts_with('.')) {
    return fail(Code::kInvalidArgument, "the prefix must end in a dot, as in --prefix {}.", prefix);
  }
  const auto* own = first.path.empty() ? nullptr : std::get_if<std::string>(&first.path.back());
  if (own != nullptr && own->find('.') != std::string::npos && name.ends_with("." + *own)) {
    return fail(Code::kInvalidArgument,
                "the prefix must be the model's place in the state, as in --prefix {}",
                first.key.substr(0, first.key.size() - own->size()));
  }
  return {};
}

std::vector<TensorSelection> divide(std::span<const Item* const> tensors, Bytes shard_size) {
  std::vector<TensorSelection> shards;
  Bytes filled;
  for (const Item* item : tensors) {
    if (shards.empty() || filled + whole_size(*item) > shard_size) {
      shards.emplace_back();
      filled = {};
    }
    shards.back().tensors.push_back(item);
    filled += whole_size(*item);
  }
  return shards;
}

Status write_json(FileSystem& files, const Path& path, const Json& document) {
  const std::string text = document.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  return files.replace(path, bytes_of(text), Durability::kSynced);
}

Status copy_description(FileSystem& files, const Path& from, const Path& to) {
  STOKER_ASSIGN(const std::vector<std::string> names, files.list(from));
  for (const std::string& name : names) {
    if (describes_model(name)) {
      STOKER_ASSIGN(const std::string contents, read_file(files, from / name, kLargestCopy));
      STOKER_TRY(files.replace(to / name, bytes_of(contents), Durability::kSynced));
    }
  }
  return {};
}

/// Writes the files under the names that `save_pretrained` gives them, and returns their size.
Result<Bytes> write_shards(Snapshot& snapshot, FileSystem& files, const Path& folder,
                           const std::vector<TensorSelection>& shards, const ExportOptions& options,
                           const Progress& progress) {
  Bytes written;
  Bytes of_tensors;
  Json file_of;
  for (size_t at = 0; at < shards.size(); ++at) {
    const std::string name =
        shards.size() == 1 ? "model.safetensors"
                           : fmt::format("model-{:05}-of-{:05}.safetensors", at + 1, shards.size());
    STOKER_ASSIGN(const Bytes size,
                  write_safetensors(snapshot, files, folder / name, shards[at], options, progress));
    written += size;
    for (const Item* item : shards[at].tensors) {
      file_of[item->key.substr(options.prefix.size())] = name;
      of_tensors += whole_size(*item);
    }
  }
  if (shards.size() > 1) {
    STOKER_TRY(
        write_json(files, folder / "model.safetensors.index.json",
                   {{"metadata", {{"total_size", of_tensors.count}}}, {"weight_map", file_of}}));
  }
  return written;
}

}  // namespace

Result<Exported> export_model_folder(Snapshot& snapshot, FileSystem& files, const Path& path,
                                     const ExportOptions& options, const ModelFolderOptions& folder,
                                     const Progress& progress) {
  const Result<std::string> config_text = read_file(files, folder.like / kConfigName, kLargestCopy);
  if (!config_text) {
    return within("--like takes the folder of a model that is on this host", config_text.error());
  }
  if (const auto there = files.list(path); there && !there->empty()) {
    return fail(Code::kAlreadyExists, "{} is not empty; remove it, or choose another folder", path);
  }
  // Python writes `Infinity` in some configs. One that is not JSON is only copied.
  Json config = Json::parse(*config_text, nullptr, /*allow_exceptions=*/false);
  STOKER_ASSIGN(const TensorSelection selection,
                select_tensors(snapshot.contents(), options,
                               [&](const Item& item) { return is_tied_on_loading(config, item); }));
  STOKER_TRY(check_prefix(*selection.tensors.front(), options.prefix));
  Exported exported{.tensors = selection.tensors.size(),
                    .values_left_out = selection.values_left_out};
  const auto write = [&](const Path& draft) -> Status {
    STOKER_TRY(files.make_directories(draft));
    STOKER_TRY(copy_description(files, folder.like, draft));
    if (update_dtype(config, selection.tensors)) {
      STOKER_TRY(write_json(files, draft / kConfigName, config));
    }
    STOKER_ASSIGN(exported.size,
                  write_shards(snapshot, files, draft, divide(selection.tensors, folder.shard_size),
                               options, progress));
    return files.sync_directory(draft);
  };
  STOKER_TRY(export_through_draft(files, path, write));
  return exported;
}

}  // namespace stoker::checkpoint
