#include "services/contracts/compile/gcc_installation.h"

#include <algorithm>
#include <array>
#include <set>

#include "common/files/temporary_directory.h"
#include "common/text.h"
#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

Result<std::string> query_gcc(Launcher& launcher, const Installation& gcc,
                              std::vector<std::string> arguments, Environment environment = {}) {
  arguments.insert(arguments.begin(), gcc.driver);
  environment["PATH"] = gcc.name.search_path;
  return query_program(launcher,
                       {.arguments = std::move(arguments), .environment = std::move(environment)});
}

/// Fills in an `Installation` by asking GCC which files it uses.
class GccInspector {
 public:
  GccInspector(Launcher& launcher, Installation& gcc, FileDependencies& dependencies)
      : launcher_(launcher), gcc_(gcc), dependencies_(dependencies) {}

  Status run() {
    STOKER_TRY(add_program(gcc_.driver));
    for (const char* name : {"cc1plus", "as", "collect2", "ld"}) {
      STOKER_ASSIGN(const std::string found, print("-print-prog-name=", name));
      STOKER_ASSIGN(const Path program, find_program(found, gcc_.name.search_path));
      STOKER_TRY(add_program(program));
      // Watch the directory too, since a specs file that appears there would change what GCC does.
      dependencies_.watch(program.parent_path());
    }
    for (const char* name : {"lto-wrapper", "liblto_plugin.so", "specs", "libgomp.spec"}) {
      STOKER_ASSIGN(const std::string program, print("-print-prog-name=", name));
      STOKER_ASSIGN(const std::string file, print("-print-file-name=", name));
      add_file(program);
      add_file(file);
    }
    STOKER_TRY(add_link_inputs());
    STOKER_TRY(find_include_directories());

    // The digest covers the files' names but not their directories, so the same GCC has the same
    // digest wherever it is installed.
    std::multiset<std::string> parts;
    for (const std::string& file : files_) {
      STOKER_ASSIGN(const Digest digest, dependencies_.watch_and_digest(file));
      parts.insert(digest.hex() + Path(file).filename().native());
    }
    gcc_.name.digest = Digest::of(join({parts.begin(), parts.end()}, "/"));
    gcc_.files.assign(files_.begin(), files_.end());
    return {};
  }

 private:
  Result<std::string> print(const std::string& option, const char* name) {
    STOKER_ASSIGN(const std::string answer, query_gcc(launcher_, gcc_, {option + name}));
    return std::string(trim(answer));
  }

  void add_file(const std::string& path) {
    if (path.starts_with('/') && FileStamp::of(path).is_file()) {
      files_.insert(path);
    }
  }

  Status add_program(const std::string& path) {
    STOKER_ASSIGN(const auto file,
                  local_file_system().open(path, OpenMode::kRead, Caching::kBuffered));
    std::array<std::byte, 4> magic{};
    STOKER_TRY(file->read_at(0, magic));
    if (text_of(magic) != "\177ELF") {
      return fail(Code::kUnsupported, "{} is a script, which could run anything", path);
    }
    add_file(path);
    STOKER_ASSIGN(const auto libraries, libraries_of(launcher_, path));
    for (const std::string& library : libraries) {
      add_file(library);
    }
    return {};
  }

  /// Finds the files that links use implicitly, by linking an empty input and seeing what the
  /// linker opens. The flags are those that bring in extra files. -fopenmp is dropped if it is not
  /// installed.
  Status add_link_inputs() {
    STOKER_ASSIGN(const auto scratch, TemporaryDirectory::create());
    std::vector<std::string> arguments{"-shared",       "-ffast-math", "-pthread",
                                       "-Wl,--verbose", "-x",          "assembler",
                                       "/dev/null",     "-o",          scratch.path() / "empty.so",
                                       "-fopenmp"};
    auto trace = query_gcc(launcher_, gcc_, arguments);
    if (!trace) {
      arguments.pop_back();
      trace = query_gcc(launcher_, gcc_, arguments);
    }
    STOKER_TRY(trace);
    constexpr std::string_view kStart = "attempt to open ";
    constexpr std::string_view kEnd = " succeeded";
    for (const std::string_view line : split(*trace, '\n')) {
      if (line.starts_with(kStart) && line.ends_with(kEnd)) {
        add_file(
            std::string(line.substr(kStart.size(), line.size() - kStart.size() - kEnd.size())));
      }
    }
    return {};
  }

  /// GCC leaves out the directories that do not exist. Those are watched, so that it is identified
  /// again if one appears.
  Status find_include_directories() {
    STOKER_ASSIGN(
        const std::string report,
        query_gcc(launcher_, gcc_, {"-E", "-v", "-x", "c++", "/dev/null", "-o", "/dev/null"}));
    constexpr std::string_view kAbsent = "ignoring nonexistent directory \"";
    bool listing = false;
    for (const std::string_view line : split(report, '\n')) {
      listing = line.starts_with("#include <...>") || (listing && line.starts_with(' '));
      if (listing && line.starts_with(' ')) {
        gcc_.include_directories.push_back(normalise("/", std::string(line.substr(1))));
      } else if (line.starts_with(kAbsent)) {
        dependencies_.watch(
            std::string(line.substr(kAbsent.size(), line.size() - kAbsent.size() - 1)));
      }
    }
    return {};
  }

  Launcher& launcher_;
  Installation& gcc_;
  FileDependencies& dependencies_;
  std::set<std::string> files_;
};

/// The meaning of "native" is remembered for one boot only. The same home may later be used with
/// another processor, as when a VM's image is moved.
std::string boot_id() {
  std::array<std::byte, 64> id{};
  const auto file = local_file_system().open("/proc/sys/kernel/random/boot_id", OpenMode::kRead,
                                             Caching::kBuffered);
  return file && (*file)->read_at(0, id) ? std::string(text_of(id)) : "";
}

}  // namespace

Result<Installation> identify_gcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                  const std::string& search_path) {
  Installation gcc;
  gcc.name = {.kind = "gcc", .digest = {}, .program = program, .search_path = search_path};
  gcc.driver = program;
  return memoize_installation(memo, gcc, [&](Installation& found, FileDependencies& dependencies) {
    return GccInspector(launcher, found, dependencies).run();
  });
}

Result<std::vector<std::string>> resolve_native(const Requester& requester, const Installation& gcc,
                                                const std::vector<std::string>& machine_flags) {
  if (join(machine_flags, " ").find("=native") == std::string::npos) {
    return machine_flags;
  }
  const std::string boot = boot_id();
  const auto compute = [&](FileDependencies& dependencies) -> Result<Memo::Answer> {
    if (boot.empty()) {
      dependencies.mark_untrackable();
    }
    std::vector<std::string> arguments{"-###", "-E", "-x", "c++", "/dev/null"};
    append(arguments, machine_flags);
    STOKER_ASSIGN(std::string plan, query_gcc(requester.launcher, gcc, arguments));
    std::erase(plan, '"');
    Memo::Answer flags;
    for (const std::string_view line : split(plan, '\n')) {
      if (!line.starts_with(' ')) {
        continue;
      }
      const std::vector<std::string_view> words = split(line, ' ');
      for (std::size_t i = 1; i < words.size(); ++i) {
        if (words[i - 1] == "--param") {
          flags.push_back("--param=" + std::string(words[i]));
        } else if (words[i].starts_with("-m") || words[i].starts_with("--param=")) {
          flags.emplace_back(words[i]);
        }
      }
    }
    if (flags.empty() || join(flags, " ").find("=native") != std::string::npos) {
      return fail(Code::kUnsupported, "{} does not say what \"native\" means", gcc.driver);
    }
    return flags;
  };
  return requester.memo.get_or_compute(
      {"native 1", gcc.name.digest.hex(), boot, join(machine_flags, " ")}, compute);
}

Result<std::vector<std::string>> library_search_path(const Requester& requester,
                                                     const Installation& gcc) {
  Environment environment;
  std::vector<std::string> question{"library path 1", gcc.driver, gcc.name.digest.hex()};
  if (requester.environment.contains("LIBRARY_PATH")) {
    question.push_back(environment["LIBRARY_PATH"] = requester.variable("LIBRARY_PATH"));
  }
  return requester.memo.get_or_compute(question, [&](FileDependencies&) -> Result<Memo::Answer> {
    STOKER_ASSIGN(const std::string report,
                  query_gcc(requester.launcher, gcc, {"-print-search-dirs"}, environment));
    constexpr std::string_view kStart = "libraries: =";
    for (const std::string_view line : split(report, '\n')) {
      if (line.starts_with(kStart)) {
        const auto directories = split(line.substr(kStart.size()), ':');
        return Memo::Answer(directories.begin(), directories.end());
      }
    }
    return fail(Code::kUnsupported, "{} does not say where its libraries are", gcc.driver);
  });
}

}  // namespace stoker::compile
