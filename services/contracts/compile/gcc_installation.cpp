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

/// Fills in an `Installation` by asking GCC or Clang which files it uses.
class GccInspector {
 public:
  GccInspector(Launcher& launcher, Installation& gcc, FileDependencies& dependencies)
      : launcher_(launcher), gcc_(gcc), dependencies_(dependencies) {}

  Status run() {
    STOKER_TRY(add_program_files(launcher_, gcc_.driver, files_));
    STOKER_TRY(is_clang(gcc_) ? add_clangs_files() : add_gccs_files());
    STOKER_TRY(add_link_inputs());
    STOKER_ASSIGN(gcc_.include_directories, find_include_directories("c++"));
    if (auto directories = find_include_directories("c")) {
      gcc_.other_include_directories = *std::move(directories);
    }
    return set_files(gcc_, files_, dependencies_);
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

  Status add_program(const char* name) {
    STOKER_ASSIGN(const std::string found, print("-print-prog-name=", name));
    STOKER_ASSIGN(const Path program, find_program(found, gcc_.name.search_path));
    // Watch the directory too, since a specs file that appears there would change what GCC does.
    dependencies_.watch(program.parent_path());
    return add_program_files(launcher_, program, files_);
  }

  Status add_gccs_files() {
    for (const char* name : {"cc1plus", "as", "collect2", "ld"}) {
      STOKER_TRY(add_program(name));
    }
    for (const char* name : {"cc1", "lto-wrapper", "liblto_plugin.so", "specs", "libgomp.spec"}) {
      STOKER_ASSIGN(const std::string program, print("-print-prog-name=", name));
      STOKER_ASSIGN(const std::string file, print("-print-file-name=", name));
      add_file(program);
      add_file(file);
    }
    return {};
  }

  /// Clang's defaults depend on the distribution, and on the newest GCC that it finds by that one's
  /// crtbegin.o. The sandbox must show it both.
  Status add_clangs_files() {
    std::error_code ignored;
    for (const Path& folder : {Path("/etc/clang"), Path(gcc_.driver).parent_path(),
                               std::filesystem::canonical(gcc_.driver, ignored).parent_path()}) {
      dependencies_.watch(folder);
    }
    STOKER_ASSIGN(const std::string version, query_gcc(launcher_, gcc_, {"--version"}));
    if (version.find("Configuration file:") != std::string::npos) {
      return fail(Code::kUnsupported, "{} reads a configuration file", gcc_.driver);
    }
    STOKER_TRY(add_program("ld"));
    STOKER_ASSIGN(const std::string start_file, print("-print-file-name=", "crtbegin.o"));
    add_file(start_file);
    dependencies_.watch(Path(start_file).parent_path().parent_path());
    for (const char* name : {"os-release", "lsb-release", "debian_version", "redhat-release",
                             "gentoo-release", "SuSE-release"}) {
      add_file(fmt::format("/etc/{}", name));
    }
    return {};
  }

  /// Finds the files that links use implicitly, by linking an empty input and seeing what the
  /// linker opens. The flags are those that bring in extra files. -fopenmp is dropped if it is not
  /// installed.
  Status add_link_inputs() {
    STOKER_ASSIGN(const auto scratch, TemporaryDirectory::create());
    std::vector<std::string> arguments{"-shared",   "-ffast-math",
                                       "-pthread",  "-Wl,--verbose",
                                       "-x",        "assembler",
                                       "/dev/null", "-lm",
                                       "-o",        scratch.path() / "empty.so",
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
  Result<std::vector<std::string>> find_include_directories(const char* language) {
    STOKER_ASSIGN(
        const std::string report,
        query_gcc(launcher_, gcc_, {"-E", "-v", "-x", language, "/dev/null", "-o", "/dev/null"}));
    constexpr std::string_view kAbsent = "ignoring nonexistent directory \"";
    std::vector<std::string> directories;
    bool listing = false;
    for (const std::string_view line : split(report, '\n')) {
      listing = line.starts_with("#include <...>") || (listing && line.starts_with(' '));
      if (listing && line.starts_with(' ')) {
        directories.push_back(normalise("/", std::string(line.substr(1))));
      } else if (line.starts_with(kAbsent)) {
        dependencies_.watch(
            std::string(line.substr(kAbsent.size(), line.size() - kAbsent.size() - 1)));
      }
    }
    return directories;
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

/// Adds to `flags` those for the processor among the words of a command that the driver would run.
void add_processor_flags(const std::vector<std::string_view>& words, bool of_clang,
                         std::vector<std::string>& flags) {
  for (std::size_t i = 1; i < words.size(); ++i) {
    const std::string word(words[i]);
    if (words[i - 1] == "--param") {
      flags.push_back("--param=" + word);
    } else if (words[i - 1] == "-target-cpu") {
      flags.push_back("-march=" + word);
    } else if (words[i - 1] == "-tune-cpu") {
      flags.push_back("-mtune=" + word);
    } else if (words[i - 1] == "-target-feature") {
      append(flags, {"-Xclang", "-target-feature", "-Xclang", word});
    } else if (!of_clang && (word.starts_with("-m") || word.starts_with("--param="))) {
      flags.push_back(word);
    }
  }
}

Result<Installation> identify_driver(Launcher& launcher, const Memo& memo, ToolchainName name) {
  Installation gcc;
  gcc.driver = name.program;
  gcc.name = std::move(name);
  return memoize_installation(memo, gcc, [&](Installation& found, FileDependencies& dependencies) {
    return GccInspector(launcher, found, dependencies).run();
  });
}

}  // namespace

Result<Installation> identify_gcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                  const std::string& search_path) {
  return identify_driver(
      launcher, memo,
      {.kind = "gcc", .digest = {}, .program = program, .search_path = search_path});
}

Result<Installation> identify_clang(Launcher& launcher, const Memo& memo,
                                    const std::string& program, const std::string& search_path) {
  return identify_driver(
      launcher, memo,
      {.kind = "clang", .digest = {}, .program = program, .search_path = search_path});
}

Result<bool> takes_c_for_cxx(const Requester& requester, const Installation& gcc) {
  const auto compute = [&](FileDependencies&) -> Result<Memo::Answer> {
    STOKER_ASSIGN(const auto scratch, TemporaryDirectory::create());
    STOKER_TRY(scratch.write("empty.c", ""));
    STOKER_ASSIGN(const std::string macros,
                  query_gcc(requester.launcher, gcc, {"-E", "-dM", scratch.path() / "empty.c"}));
    return Memo::Answer{macros.find("#define __cplusplus") != std::string::npos ? "c++" : "c"};
  };
  STOKER_ASSIGN(const auto answer,
                requester.memo.get_or_compute({"language 1", gcc.name.digest.hex()}, compute));
  return answer.at(0) == "c++";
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
      if (line.starts_with(' ')) {
        add_processor_flags(split(line, ' '), is_clang(gcc), flags);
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
        // Clang searches LIBRARY_PATH last, and leaves it out of this report.
        const std::string path = fmt::format(
            "{}{}", line.substr(kStart.size()),
            is_clang(gcc) && !environment.empty() ? ":" + environment["LIBRARY_PATH"] : "");
        Memo::Answer directories;
        for (const std::string_view directory : split(path, ':')) {
          directories.emplace_back(directory.empty() ? "." : directory);
        }
        return directories;
      }
    }
    return fail(Code::kUnsupported, "{} does not say where its libraries are", gcc.driver);
  });
}

}  // namespace stoker::compile
