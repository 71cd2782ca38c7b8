#include "services/client/compile/nvcc_command.h"

#include <algorithm>
#include <cctype>
#include <deque>
#include <optional>

#include "common/files/file_system.h"
#include "services/client/compile/directives.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

// These lists name options without their dashes, and with spaces between them.

/// The options with no value that only change what is compiled or reported.
constexpr std::string_view kPlainSwitches =
    "allow-unsupported-compiler expt-relaxed-constexpr extended-lambda expt-extended-lambda "
    "use_fast_math extra-device-vectorization no-exceptions noeh m64 disable-warnings w restrict "
    "keep-device-functions resource-usage res-usage no-compress no-align-double Wreorder "
    "Wdefault-stream-launch Wmissing-launch-bounds Wext-lambda-captures-this "
    "Wno-deprecated-declarations Wno-deprecated-gpu-targets display-error-number err-no "
    "no-display-error-number no-err-no no-host-device-initializer-list nohdinitlist "
    "no-host-device-move-forward nohdmoveforward forward-unknown-to-host-linker";
/// The same, with a value.
constexpr std::string_view kPlainOptions =
    "gpu-architecture arch gpu-code code generate-code gencode std optimize O Ofast-compile Ofc "
    "dopt maxrregcount ftz prec-div prec-sqrt fmad default-stream threads t split-compile Werror "
    "ftemplate-depth ftemplate-backtrace-limit diag-error diag-suppress diag-warn cudart cudadevrt "
    "compress-mode static-global-template-stub device-entity-has-hidden-visibility "
    "device-stack-protector jump-table-density jtd brief-diagnostics brief-diag frandom-seed "
    "undefine-macro U ptxas-options Xptxas Xfatbin Xcudafe";
/// The options with no value that put the source's path into device code.
constexpr std::string_view kSwitchesWithPaths =
    "device-debug G generate-line-info lineinfo source-in-ptx src-in-ptx device-c dc "
    "extensible-whole-program ewp";
/// These single letters may have their value attached, as in -O3.
constexpr std::string_view kJoinedLetters = "IDUOLlt";

bool is_listed(std::string_view name, std::string_view list) {
  return std::ranges::count(split(list, ' '), name) != 0;
}

/// Whether a value names no path, and means the same after the shell that nvcc passes it through.
bool is_plain_value(std::string_view value) {
  return std::ranges::all_of(value, [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_=+-.:,[] \"'").find(c) != std::string_view::npos;
  });
}

/// Each of the functions that return bool tries to take the current word. If none does, the command
/// is not cached.
class NvccParser {
 public:
  NvccParser(std::span<const std::string> arguments, Path directory)
      : rest_(arguments.begin(), arguments.end()), directory_(std::move(directory)) {
    forwards_unknown_ = std::ranges::any_of(arguments, [](const std::string& word) {
      return word.ends_with("-forward-unknown-to-host-compiler");
    });
    command_.links = false;
  }

  Result<NvccCommand> run() && {
    while (!rest_.empty()) {
      word_ = take_next();
      if (!(word_.starts_with('-') ? option() : input())) {
        return fail(Code::kUnsupported, "the argument {}", word_);
      }
    }
    if (!shell_safe_) {
      return fail(Code::kUnsupported, "nvcc's shell would expand one of its arguments");
    }
    if (extension_.empty() || command_.source.empty() ||
        !(is_cuda_ || command_.source.ends_with(".cu"))) {
      return fail(Code::kUnsupported, "it links, or has no CUDA source");
    }
    if (command_.output.empty()) {
      command_.output = Path(command_.source).stem().native() + extension_;
    }
    STOKER_TRY(complete_depfile_request(command_));
    return std::move(command_);
  }

 private:
  std::string take_next() {
    std::string word = std::move(rest_.front());
    rest_.pop_front();
    shell_safe_ &= word.find_first_of("$`\n") == std::string::npos;
    return word;
  }

  bool is(std::string_view names) const { return !attached_ && is_listed(name_, names); }

  /// If the current option is one of these, takes its value into `value_`.
  bool has_value(std::string_view names) {
    if (!is_listed(name_, names) || (!attached_ && rest_.empty())) {
      return false;
    }
    value_ = attached_ ? *attached_ : take_next();
    return true;
  }

  /// Passes the option on to nvcc, as it was spelled.
  bool keep() {
    command_.flags.push_back(word_);
    return true;
  }
  bool keep_with_value() {
    keep();
    if (!attached_) {
      command_.flags.push_back(value_);
    }
    return true;
  }

  bool input() {
    command_.link.push_back({LinkItem::Kind::kSource, word_});
    return !word_.starts_with('@') && word_.find_first_of("\"\\") == std::string::npos &&
           std::exchange(command_.source, word_).empty();
  }

  bool option() {
    const std::string text = word_.substr(word_.starts_with("--") ? 2 : 1);
    const std::size_t equals = text.find('=');
    name_ = text.substr(0, equals);
    attached_ = equals == std::string::npos ? std::nullopt : std::optional(text.substr(equals + 1));
    if (const auto taken = known_option()) {
      return *taken;
    }
    // Other options of nvcc's start with a small l or t, so those letters need a closer look.
    const bool joined = !word_.starts_with("--") && text.size() > 1 &&
                        kJoinedLetters.find(text[0]) != std::string_view::npos &&
                        !is_listed(name_, "lib link lto ltoir ldir") &&
                        (text[0] != 't' || std::isdigit(static_cast<unsigned char>(text[1])) != 0);
    if (joined) {
      name_ = text.substr(0, 1);
      attached_ = text.substr(1);
      return known_option().value_or(false);
    }
    // nvcc has options of its own that look like these.
    return forwards_unknown_ && (word_ == "-pthread" || word_.find_first_of("fWm") == 1) &&
           !word_.starts_with("-fdevice") && !word_.starts_with("-forward") && host_flags(word_);
  }

  /// Returns nothing if the option is not in any list, and otherwise whether it can be cached.
  std::optional<bool> known_option() {
    if (is("compile c device-w dw device-c dc cubin ptx fatbin")) {
      command_.device_code_has_paths |= is(kSwitchesWithPaths);
      extension_ = is("cubin ptx fatbin") ? "." + name_ : ".o";
      // PyTorch gives -c twice.
      return command_.phase == word_ || (std::exchange(command_.phase, word_).empty() && keep());
    }
    if (is(kSwitchesWithPaths) || is(kPlainSwitches) || is("debug g")) {
      command_.device_code_has_paths |= is(kSwitchesWithPaths);
      command_.debug_info |= is("debug g device-debug G");
      return keep();
    }
    if (has_value("relocatable-device-code rdc")) {
      command_.device_code_has_paths |= value_ != "false";
      return keep_with_value();
    }
    if (has_value(kPlainOptions)) {
      // "native" is whatever GPU the host has, and ptxas has files of options too.
      return is_plain_value(value_) && value_.find("native") == std::string::npos &&
             value_.find("-optf") == std::string::npos &&
             value_.find("-file") == std::string::npos && keep_with_value();
    }
    if (has_value("define-macro D")) {
      return is_cacheable_macro(value_) && keep_with_value();
    }
    if (has_value("compiler-options Xcompiler")) {
      return host_flags(value_);
    }
    if (has_value("x")) {
      return is_cuda_ = value_ == "cu";
    }
    // A library does nothing unless there is a link. It is kept all the same, since the word may be
    // an option that is not listed here, as -legacy-launch-seq is.
    if (has_value("library l")) {
      return is_plain_value(value_) && keep_with_value();
    }
    if (is("forward-unknown-to-host-compiler") || has_value("library-path L")) {
      return true;
    }
    if (const auto taken = file_option()) {
      return taken;
    }
    return depfile_option() ? std::optional(true) : std::nullopt;
  }

  std::optional<bool> file_option() {
    if (has_value("output-file o")) {
      return value_ != "-" && std::exchange(command_.output, value_).empty();
    }
    if (has_value("compiler-bindir ccbin")) {
      command_.host_compiler = value_;
      return true;
    }
    if (has_value("options-file optf")) {
      return read_options();
    }
    if (!has_value("include-path I system-include isystem pre-include include")) {
      return std::nullopt;
    }
    for (const std::string_view path : split(value_, ',')) {
      if (path.empty() || path == "-" || path.starts_with('=') ||
          path.find_first_of("\"\\") != std::string_view::npos) {
        return false;
      }
      if (is_listed(name_, "pre-include include")) {
        command_.forced_includes.emplace_back(path);
      } else {
        command_.include_directories.push_back(
            {is_listed(name_, "include-path I") ? "-I" : "-isystem", std::string(path)});
      }
    }
    return true;
  }

  bool depfile_option() {
    DepfileRequest& depfile = command_.depfile;
    if (is("generate-dependencies-with-compile MD")) {
      depfile.wanted = depfile.system_headers = true;
    } else if (is("generate-nonsystem-dependencies-with-compile MMD")) {
      depfile.wanted = true;
    } else if (is("generate-dependency-targets MP")) {
      depfile.phony_targets = true;
    } else if (has_value("dependency-output MF")) {
      depfile.path = value_;
    } else if (has_value("dependency-target-name MT")) {
      depfile.targets = {value_};
    } else {
      return false;
    }
    return true;
  }

  bool read_options() {
    constexpr int kMostOptionFiles = 16;
    const auto text = read_file(local_file_system(), directory_ / value_, mebibytes(1));
    if (!text || ++option_files_ > kMostOptionFiles) {
      return false;
    }
    const auto words = split_nvcc_options(*text);
    if (words) {
      rest_.insert(rest_.begin(), words->begin(), words->end());
    }
    return words.ok();
  }

  /// Takes a list of flags for the host compiler, if GCC's own parser finds that they name no file.
  bool host_flags(std::string list) {
    if (!is_plain_value(list) || list.find('[') != std::string::npos) {
      return false;
    }
    std::ranges::replace(list, ',', ' ');
    std::vector<std::string> arguments;
    for (std::string_view flag : split(list, ' ')) {
      if (flag.size() > 2 && flag.find_first_of("\"'") == 0 && flag.ends_with(flag.front())) {
        flag = flag.substr(1, flag.size() - 2);
      }
      if (flag.find_first_of("\"'") != std::string_view::npos || flag.starts_with("-x")) {
        return false;
      }
      if (!flag.empty()) {
        arguments.emplace_back(flag);
      }
    }
    append(arguments, {"-c", "source.cpp"});
    const auto host = parse_cxx_command(arguments);
    if (!host || host->flags.size() + host->machine_flags.size() + 2 != arguments.size()) {
      return false;
    }
    for (const std::string& flag : host->flags) {
      command_.flags.push_back("-Xcompiler=" + flag);
    }
    append(command_.machine_flags, host->machine_flags);
    command_.debug_info |= host->debug_info;
    command_.compresses_debug_info |= host->compresses_debug_info;
    return true;
  }

  std::deque<std::string> rest_;
  Path directory_;
  /// The current word. If it is an option, also its name and any value that is part of the word.
  std::string word_;
  std::string name_;
  std::optional<std::string> attached_;
  std::string value_;
  /// The usual extension of the output. It is empty until an option says what to make.
  std::string extension_;
  bool is_cuda_ = false;
  bool forwards_unknown_ = false;
  bool shell_safe_ = true;
  int option_files_ = 0;
  NvccCommand command_;
};

}  // namespace

Result<NvccCommand> parse_nvcc_command(std::span<const std::string> arguments,
                                       const std::filesystem::path& directory) {
  return NvccParser(arguments, directory).run();
}

Result<std::vector<std::string>> split_nvcc_options(std::string_view text) {
  std::vector<std::string> words(1);
  bool quoted = false;
  for (const char c : text) {
    if (c == '"') {
      quoted = !quoted;
    } else if (!quoted && std::isspace(static_cast<unsigned char>(c)) != 0) {
      words.emplace_back();
    } else {
      words.back() += c;
    }
  }
  std::erase(words, "");
  // Quotes may be part of a macro's value, so such a list is left for nvcc to read.
  const bool quotes_macro = text.find('"') != std::string_view::npos &&
                            std::ranges::any_of(words, [](const std::string& word) {
                              return word.starts_with("-D") || word.starts_with("--define-macro");
                            });
  if (quoted || quotes_macro || text.find_first_of("\\'") != std::string_view::npos) {
    return fail(Code::kUnsupported, "the quoting in the options {}", text.substr(0, 200));
  }
  return words;
}

}  // namespace stoker::compile
