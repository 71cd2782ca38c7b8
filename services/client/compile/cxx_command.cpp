#include "services/client/compile/cxx_command.h"

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <optional>

#include "services/client/compile/directives.h"
#include "services/contracts/compile/depfile.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_any(std::string_view word, Words words) {
  return std::ranges::find(words, word) != words.end();
}

bool starts_with_any(std::string_view word, Words prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return word.starts_with(prefix); });
}

std::optional<SourceLanguage> language_of(std::string_view extension) {
  if (is_any(extension, {".cpp", ".cc", ".cxx", ".c++", ".C", ".CPP"})) {
    return SourceLanguage::kCxx;
  }
  return extension == ".c" ? std::optional(SourceLanguage::kByDriver) : std::nullopt;
}

/// Whether a flag reads or writes files of its own, runs other programs, reports on the run itself,
/// changes how text and headers are read, or records paths that cannot be mapped. A cached build
/// could not reproduce any of that.
bool has_side_effects(std::string_view flag) {
  return flag.find('/') != std::string_view::npos ||
         flag.find("-prefix-map") != std::string_view::npos || flag.ends_with("-report") ||
         starts_with_any(flag, {"-fplugin",
                                "-fprofile",
                                "-fauto-profile",
                                "-ftest-coverage",
                                "-fbranch-probabilities",
                                "-fdump",
                                "-fstack-usage",
                                "-fcallgraph-info",
                                "-fsave-optimization-record",
                                "-fopt-info",
                                "-flto",
                                "-fuse-l",
                                "-fmodule",
                                "-fpch",
                                "-fsyntax-only",
                                "-ftime-",
                                "-foffload",
                                "-fopenacc",
                                "-fcompare-debug",
                                "-finput-charset",
                                "-fpreprocessed",
                                "-fdirectives-only",
                                "-fsanitize",
                                "-fdiagnostics-absolute-paths",
                                "-fdiagnostics-format",
                                "-fdiagnostics-add-output",
                                "-fdiagnostics-set-output",
                                "-fdeps",
                                "-fcanonical-system-headers",
                                "-fhelp",
                                "-fversion",
                                "-fvtable-verify",
                                "-gsplit-dwarf",
                                "-gcc-",
                                "-gen-",
                                "-mllvm",
                                "-m16",
                                "-m32",
                                "-mx32",
                                "-mabi",
                                "-Wa,",
                                "-Wp,",
                                "-Wmissing-include-dirs",
                                "-Werror=missing-include-dirs"});
}

/// Whether a `-Wl,` flag has only options that are known to read and write no other file.
bool is_plain_linker_flag(std::string_view flag) {
  const std::vector<std::string_view> words = split(flag.substr(4), ',');
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (is_any(words[i], {"-rpath", "--rpath", "-soname", "--soname", "-z", "--exclude-libs"})) {
      if (++i == words.size()) {
        return false;
      }
    } else if (!is_any(words[i],
                       {"--as-needed", "--no-as-needed", "--whole-archive", "--no-whole-archive",
                        "--start-group", "--end-group", "-s", "-S", "--strip-all", "--strip-debug",
                        "--gc-sections", "--sort-common", "--no-undefined", "--build-id",
                        "--enable-new-dtags", "--disable-new-dtags", "--allow-shlib-undefined",
                        "--no-relax"}) &&
               !starts_with_any(words[i], {"-rpath=", "--rpath=", "-soname=", "--soname=", "-O",
                                           "-Bsymbolic", "--hash-style=", "--exclude-libs="})) {
      return false;
    }
  }
  return true;
}

/// Each of the functions that return bool tries to take the current word, `word_`. If none does,
/// the command is not cached.
class Parser {
 public:
  explicit Parser(std::span<const std::string> arguments) : rest_(arguments) {}

  Result<CxxCommand> run() && {
    while (!rest_.empty()) {
      word_ = rest_.front();
      rest_ = rest_.subspan(1);
      if (!(word_.starts_with('-') ? path_option() || depfile_option() || flag() : input())) {
        return fail(Code::kUnsupported, "the argument {}", word_);
      }
    }
    STOKER_TRY(finish());
    return std::move(command_);
  }

 private:
  /// If the current word is `option`, returns its value, as in `-Ivalue` or `-I value`. In the
  /// second form it consumes the next word.
  std::optional<std::string> value_of(std::string_view option) {
    if (!word_.starts_with(option)) {
      return std::nullopt;
    }
    if (word_.size() > option.size()) {
      return word_.substr(option.size());
    }
    if (rest_.empty() || rest_.front().empty()) {
      return std::nullopt;
    }
    std::string value = rest_.front();
    rest_ = rest_.subspan(1);
    return value;
  }

  bool path_option() {
    for (const char* option : {"-I", "-iquote", "-isystem", "-idirafter"}) {
      if (auto path = value_of(option)) {
        command_.include_directories.push_back({option, *path});
        return *path != "-" && !path->starts_with('=') && !path->starts_with("$SYSROOT");
      }
    }
    if (auto header = value_of("-include")) {
      command_.forced_includes.push_back(*header);
    } else if (auto output = value_of("-o")) {
      command_.output = *output;
    } else if (auto directory = value_of("-L")) {
      command_.library_directories.push_back(*directory);
      return !directory->starts_with('=');
    } else if (auto library = value_of("-l")) {
      command_.link.push_back({LinkItem::Kind::kLibrary, *library});
    } else {
      return false;
    }
    return true;
  }

  bool depfile_option() {
    DepfileRequest& depfile = command_.depfile;
    if (word_ == "-MD" || word_ == "-MMD") {
      depfile.wanted = true;
      depfile.system_headers = word_ == "-MD";
    } else if (word_ == "-MP") {
      depfile.phony_targets = true;
    } else if (auto path = value_of("-MF")) {
      depfile.path = *path;
    } else if (auto target = value_of("-MT")) {
      depfile.targets.push_back(*target);
    } else if (auto unquoted = value_of("-MQ")) {
      depfile.targets.push_back(quote_for_make(*unquoted));
    } else {
      return false;
    }
    return true;
  }

  bool flag() {
    if (word_ == "-c") {
      command_.links = false;
    } else if (word_ == "-shared") {
      shared_ = true;
    } else if (auto language = value_of("-x")) {
      word_ = "-x " + *language;
      forced_language_.reset();
      names_language_ = true;
      if (*language == "c" || *language == "c++") {
        forced_language_ = *language == "c" ? SourceLanguage::kC : SourceLanguage::kCxx;
      }
      return forced_language_ || *language == "none";
    } else if (auto macro = value_of("-D")) {
      command_.flags.push_back("-D" + *macro);
      return is_cacheable_macro(*macro);
    } else if (auto undefined = value_of("-U")) {
      command_.flags.push_back("-U" + *undefined);
    } else if (auto parameter = value_of(word_ == "--param" ? "--param" : "--param=")) {
      command_.flags.push_back("--param=" + *parameter);
    } else if (word_.starts_with("-Wl,")) {
      command_.link.push_back({LinkItem::Kind::kFlag, word_});
      return is_plain_linker_flag(word_);
    } else if (starts_with_any(word_, {"-march=", "-mtune=", "-mcpu="})) {
      command_.machine_flags.push_back(word_);
    } else {
      return plain_flag();
    }
    return true;
  }

  bool plain_flag() {
    if (word_.starts_with("-gz")) {
      command_.compresses_debug_info = word_ != "-gz=none";
    } else if (word_.starts_with("-g") && !word_.starts_with("-gno-")) {
      command_.debug_info = word_ != "-g0";
    }
    command_.flags.push_back(word_);
    return !has_side_effects(word_) &&
           (starts_with_any(word_,
                            {"-O", "-W", "-f", "-g", "-m", "-std=", "--std=", "-pedantic"}) ||
            is_any(word_, {"-w", "-s", "-pthread", "-pipe", "-ansi", "-rdynamic"}));
  }

  bool input() {
    const std::string extension = std::filesystem::path(word_).extension();
    if (word_.starts_with('@')) {
      return false;
    }
    if (const auto language = forced_language_ ? forced_language_ : language_of(extension)) {
      command_.language = *language;
      command_.link.push_back({LinkItem::Kind::kSource, word_});
      // After `-x none`, g++ takes a .c file for C, and clang++ still takes it for C++.
      return std::exchange(command_.source, word_).empty() &&
             !(names_language_ && *language == SourceLanguage::kByDriver);
    }
    command_.link.push_back({LinkItem::Kind::kFile, word_});
    return is_any(extension, {".o", ".a"});
  }

  Status finish() {
    const auto files = std::ranges::count(command_.link, LinkItem::Kind::kFile, &LinkItem::kind);
    if (command_.links && !shared_) {
      return fail(Code::kUnsupported, "it links an executable");
    }
    if (command_.source.empty() && (files == 0 || !command_.links)) {
      return fail(Code::kUnsupported, "it has no C or C++ source");
    }
    if (!command_.links && files > 0) {
      return fail(Code::kUnsupported, "-c with an object file");
    }
    if (command_.output.empty()) {
      command_.output =
          command_.links ? "a.out" : std::filesystem::path(command_.source).stem().string() + ".o";
    }
    if (command_.output == "-") {
      return fail(Code::kUnsupported, "it writes to standard output");
    }
    return complete_depfile_request(command_);
  }

  std::span<const std::string> rest_;
  std::string word_;
  bool shared_ = false;
  bool names_language_ = false;
  std::optional<SourceLanguage> forced_language_;
  CxxCommand command_;
};

}  // namespace

Status complete_depfile_request(CxxCommand& command) {
  DepfileRequest& depfile = command.depfile;
  if (!depfile.wanted) {
    if (depfile.path.empty() && depfile.targets.empty() && !depfile.phony_targets) {
      return {};
    }
    return fail(Code::kUnsupported, "-MF, -MT or -MP without -MD");
  }
  if (command.source.empty() || depfile.path == "-") {
    return fail(Code::kUnsupported, "-MD without a source or a file to write");
  }
  if (depfile.path.empty()) {
    depfile.path = std::filesystem::path(command.output).replace_extension(".d");
  }
  if (depfile.targets.empty()) {
    depfile.targets.push_back(quote_for_make(command.output));
  }
  return {};
}

Result<CxxCommand> parse_cxx_command(std::span<const std::string> arguments) {
  return Parser(arguments).run();
}

bool is_named_like_input(const std::string& word) {
  const std::string extension = std::filesystem::path(word).extension();
  return language_of(extension) || word.find(".so.") != std::string::npos ||
         is_any(extension, {".o", ".a", ".so", ".cu", ".s", ".S", ".i", ".ii", ".h", ".hpp"});
}

bool is_query(std::span<const std::string> arguments) {
  return std::ranges::all_of(arguments, [](const std::string& word) { return word == "-v"; }) ||
         std::ranges::any_of(arguments, [](const std::string& word) {
           return is_any(word, {"--version", "-dumpversion", "-dumpfullversion", "-dumpmachine",
                                "-dumpspecs", "-###", "-E", "-M", "-MM"}) ||
                  starts_with_any(word, {"-print-", "--print-", "--help"});
         });
}

}  // namespace stoker::compile
