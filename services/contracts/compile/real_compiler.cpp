#include "services/contracts/compile/real_compiler.h"

#include <algorithm>

#include "common/text.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

std::vector<std::string> trivial_command() {
  return {"-S", "-x", "c++", "/dev/null", "-o", "/dev/null"};
}

Result<Path> on_path(const Requester& requester, const std::string& name) {
  const std::string path = requester.variable("PATH");
  STOKER_ASSIGN(const Path found, find_program(name, path.empty() ? "/usr/bin:/bin" : path));
  return requester.directory / found;
}

/// Returns the commands that a compiler would run (`-###`). The random names of temporary files are
/// blanked, so that two dry runs can be compared.
Result<std::string> dry_run(const Requester& requester, std::vector<std::string> command,
                            std::span<const std::string> arguments) {
  command.emplace_back("-###");
  command.insert(command.end(), arguments.begin(), arguments.end());
  STOKER_ASSIGN(std::string plan,
                query_program(requester.launcher, {.arguments = std::move(command),
                                                   .environment = requester.environment,
                                                   .directory = requester.directory}));
  constexpr std::string_view kBlank = "/ccXXXXXX.";
  for (auto at = plan.find("/cc"); at != std::string::npos; at = plan.find("/cc", at + 1)) {
    if (plan.find('.', at) == at + kBlank.size() - 1) {
      plan.replace(at, kBlank.size(), kBlank);
    }
  }
  return plan;
}

/// Returns a compiler's report of where it looks for headers. A wrapper can change that through the
/// environment, which a dry run would not show.
Result<std::string> include_path(const Requester& requester, std::vector<std::string> command) {
  append(command, {"-E", "-v", "-x", "c++", "/dev/null", "-o", "/dev/null"});
  return query_program(requester.launcher, {.arguments = std::move(command),
                                            .environment = requester.environment,
                                            .directory = requester.directory});
}

/// Returns the name by which GCC's driver was run, or an empty string if the dry run is not GCC's.
std::string driver_in(std::string_view plan) {
  constexpr std::string_view kStart = "COLLECT_GCC=";
  for (const std::string_view line : split(plan, '\n')) {
    if (line.starts_with(kStart)) {
      return std::string(line.substr(kStart.size()));
    }
  }
  return "";
}

/// Returns "gcc" or "clang" if the program is such a driver itself, and not a wrapper of one.
/// Otherwise the result is empty.
Result<std::string> driver_kind(const Requester& requester, const std::string& program) {
  const auto compute = [&](FileDependencies& dependencies) -> Result<Memo::Answer> {
    dependencies.watch(program);
    STOKER_ASSIGN(const std::string plan, dry_run(requester, {program}, trivial_command()));
    if (driver_in(plan) == program) {
      return Memo::Answer{"gcc"};
    }
    std::error_code ignored;
    const std::string runs_itself =
        fmt::format("\n \"{}\" \"-cc1\" ", std::filesystem::canonical(program, ignored));
    return Memo::Answer{plan.find(runs_itself) != std::string::npos ? "clang" : ""};
  };
  STOKER_ASSIGN(const auto answer, requester.memo.get_or_compute({"driver 2", program}, compute));
  return answer.at(0);
}

/// Returns the GCC that a wrapper would run with these arguments, if it leaves them unchanged.
Result<Path> gcc_behind(const Requester& requester, const std::vector<std::string>& wrapper,
                        std::span<const std::string> arguments) {
  STOKER_ASSIGN(const std::string wrapped, dry_run(requester, wrapper, arguments));
  const std::string name = driver_in(wrapped);
  if (name.empty()) {
    return fail(Code::kUnsupported, "{} is not GCC, Clang or a wrapper of GCC", wrapper.front());
  }
  STOKER_ASSIGN(const std::string bare, dry_run(requester, {name}, arguments));
  STOKER_ASSIGN(Path driver, on_path(requester, name));
  STOKER_ASSIGN(const std::string kind, driver_kind(requester, driver));
  STOKER_ASSIGN(const std::string wrapped_path, include_path(requester, wrapper));
  STOKER_ASSIGN(const std::string bare_path, include_path(requester, {name}));
  if (kind != "gcc" || bare != wrapped || bare_path != wrapped_path) {
    return fail(Code::kUnsupported, "{} changes the compiler's command", join(wrapper, " "));
  }
  return driver;
}

/// Returns a PATH of only the directories in which the assembler and the linker are first found.
std::string binutils_path(const Requester& requester) {
  const std::string path = requester.variable("PATH") + ":/usr/bin";
  std::vector<std::string> wanted{"as", "ld"};
  std::vector<std::string> directories;
  for (const std::string_view entry : split(path, ':')) {
    const Path directory = requester.directory / entry;
    if (std::erase_if(wanted,
                      [&](auto& name) { return FileStamp::of(directory / name).is_file(); })) {
      directories.push_back(directory);
    }
  }
  return join(directories, ":");
}

}  // namespace

Result<std::vector<std::string>> real_compiler(const Requester& requester) {
  std::string setting(trim(requester.variable("STOKER_CXX")));
  if (setting.empty() || Path(setting).filename() == "stoker-c++") {
    setting = "g++";
  }
  std::vector<std::string> command{setting};
  if (!FileStamp::of(requester.directory / setting).is_file()) {
    // It is not a path, so it may be a command of several words, such as "ccache g++".
    const auto words = split(setting, ' ');
    command.assign(words.begin(), words.end());
    std::erase(command, "");
  }
  const auto program = compiler_named(requester, command.front());
  if (!program) {
    return fail(Code::kNotFound,
                "cannot find the C++ compiler {}; install it, or name another in STOKER_CXX",
                setting);
  }
  command.front() = *program;
  return command;
}

Result<Path> compiler_named(const Requester& requester, const std::string& name) {
  auto program = on_path(requester, name);
  if (!program || !FileStamp::of(*program).is_file()) {
    return fail(Code::kNotFound, "cannot find the compiler {}", name);
  }
  return program;
}

Result<Installation> find_compiler(const Requester& requester,
                                   const std::vector<std::string>& command,
                                   std::span<const std::string> arguments) {
  Path driver = command.front();
  std::string kind;
  if (command.size() == 1) {
    STOKER_ASSIGN(kind, driver_kind(requester, driver));
  }
  if (kind.empty()) {
    STOKER_ASSIGN(driver, gcc_behind(requester, command, arguments));
  }
  std::error_code error;
  const Path real =
      kind == "clang" ? std::filesystem::canonical(driver.parent_path(), error) / driver.filename()
                      : std::filesystem::canonical(driver, error);
  if (error) {
    return system_error(error.value(), driver.native());
  }
  const auto identify = kind == "clang" ? identify_clang : identify_gcc;
  return identify(requester.launcher, requester.memo, real, binutils_path(requester));
}

Result<Installation> find_own_compiler(const Requester& requester) {
  STOKER_ASSIGN(const auto command, real_compiler(requester));
  return find_compiler(requester, command, trivial_command());
}

Result<Digest> toolchain_digest(const Requester& requester) {
  if (const auto compiler = find_own_compiler(requester)) {
    return compiler->name.digest;
  }
  STOKER_ASSIGN(const auto command, real_compiler(requester));
  STOKER_ASSIGN(const Digest program, requester.memo.digest_of_file(command.front()));
  Requester anywhere = requester;
  // Clang prints its working directory, which must not affect the digest.
  anywhere.directory = "/";
  const auto plan = dry_run(anywhere, command, trivial_command());
  const auto path = include_path(anywhere, command);
  return Hasher()
      .field(program)
      .field(join(command, " "))
      .field(plan ? *plan : "")
      .field(path ? *path : "")
      .finish();
}

}  // namespace stoker::compile
