#include "services/client/compile/link_plan.h"

#include <algorithm>
#include <optional>

#include "services/client/compile/linker_view.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

class LinkPlanner {
 public:
  LinkPlanner(const Requester& requester, const Installation& gcc, BuildPlan& plan)
      : requester_(requester), gcc_(gcc), plan_(plan) {}

  Status run(const CxxCommand& command) {
    restores_placeholders_ = !command.compresses_debug_info;
    STOKER_ASSIGN(const auto standard, library_search_path(requester_, gcc_));
    add_directories(command.library_directories);
    const std::size_t first_standard = directories_.size();
    add_directories(standard);

    std::vector<std::string>& arguments = plan_.spec.link_arguments;
    arguments = {"-shared", fmt::format("-L{}/lib", kLibraryDirectory)};
    for (const LinkItem& item : command.link) {
      STOKER_ASSIGN(std::string argument, add_item(item));
      arguments.push_back(std::move(argument));
    }
    // GCC also links start files and libraries that the command does not name. A file of the same
    // name in the user's directories would be used in their place, so look for those too.
    for (const std::string& file : gcc_.files) {
      const Path name = Path(file).filename();
      if (name.extension() == ".o") {
        const auto found = find({name}, first_standard);
        if (found && !is_toolchains(*found)) {
          return fail(Code::kUnsupported, "{} hides the toolchain's own", *found);
        }
      } else if (name.native().starts_with("lib") && name != "liblto_plugin.so" &&
                 (name.extension() == ".so" || name.extension() == ".a")) {
        STOKER_TRY(add_library(name.stem().native().substr(3)));
      }
    }
    // libgcc_s.so is a linker script, which makes the linker search for this file.
    return add_library(":libgcc_s.so.1");
  }

 private:
  void add_directories(const std::vector<std::string>& directories) {
    for (const std::string& directory : directories) {
      Path path = requester_.directory / directory;
      if (FileStamp::of(path).is_directory()) {
        directories_.push_back(std::move(path));
      }
    }
  }

  std::optional<Path> find(const std::vector<std::string>& names, std::size_t first = 0) const {
    for (const Path& directory : std::span(directories_).subspan(first)) {
      for (const std::string& name : names) {
        if (FileStamp::of(directory / name).is_file()) {
          return directory / name;
        }
      }
    }
    return std::nullopt;
  }

  bool is_toolchains(const Path& path) const {
    const std::string ending = "/" + path.filename().native();
    return std::ranges::any_of(gcc_.files, [&](const std::string& file) {
      return file.ends_with(ending) && FileStamp::of(file).same_file(FileStamp::of(path));
    });
  }

  Result<std::string> add_item(const LinkItem& item) {
    switch (item.kind) {
      case LinkItem::Kind::kSource:
        return "";
      case LinkItem::Kind::kFlag:
        return item.text;
      case LinkItem::Kind::kLibrary:
        STOKER_TRY(add_library(item.text));
        return "-l" + item.text;
      case LinkItem::Kind::kFile:
        break;
    }
    const std::size_t position = plan_.spec.link_arguments.size();
    const std::string place = fmt::format("{}/{}", position, Path(item.text).filename());
    STOKER_TRY(add_file(place, {requester_.directory / item.text,
                                restores_placeholders_ ? position * kFoldersOfAnObject : 0}));
    return fmt::format("{}/{}", kLibraryDirectory, place);
  }

  /// A library that is not found is left out. The pool's link then fails too, and the client builds
  /// for itself, which gives the real linker's error.
  Status add_library(const std::string& name) {
    if (name.find('/') != std::string::npos) {
      return fail(Code::kUnsupported, "-l{}", name);
    }
    const auto found = name.starts_with(':') ? find({name.substr(1)})
                                             : find({"lib" + name + ".so", "lib" + name + ".a"});
    if (!found || is_toolchains(*found)) {
      return {};
    }
    // The linker looks for what a script names in the script's own folder first.
    if (name == "gcc_s" && find({"libgcc_s.so.1"}) != found->parent_path() / "libgcc_s.so.1") {
      return fail(Code::kUnsupported, "{} is not beside the first libgcc_s.so.1", *found);
    }
    return add_file("lib/" + found->filename().native(), {*found});
  }

  Status add_file(const std::string& place, const LinkedFile& file) {
    // The answer is the view's digest, followed by the folders of its placeholders.
    const auto compute = [&](FileDependencies& dependencies) -> Result<Memo::Answer> {
      if (!dependencies.watch(file.path).is_file()) {
        return fail(Code::kUnsupported, "{} is not a regular file", file.path);
      }
      DebugFolders folders;
      STOKER_ASSIGN(const std::string view, linker_view(file, folders));
      Memo::Answer answer{Digest::of(view).hex()};
      for (const auto& [number, folder] : folders) {
        answer.push_back(folder);
      }
      return answer;
    };
    STOKER_ASSIGN(const auto answer,
                  requester_.memo.get_or_compute(
                      {"linker view 2", file.path, std::to_string(file.first_folder)}, compute));
    const Digest digest = Digest::from_hex(answer.at(0)).value_or(Digest{});
    plan_.libraries[place] = digest;
    plan_.library_files[digest] = file;
    for (std::size_t i = 1; i < answer.size(); ++i) {
      plan_.debug_folders[file.first_folder + i - 1] = answer[i];
    }
    return {};
  }

  const Requester& requester_;
  const Installation& gcc_;
  BuildPlan& plan_;
  std::vector<Path> directories_;
  bool restores_placeholders_ = true;
};

}  // namespace

Status plan_link(const Requester& requester, const Installation& gcc, const CxxCommand& command,
                 BuildPlan& plan) {
  return LinkPlanner(requester, gcc, plan).run(command);
}

}  // namespace stoker::compile
