#include "services/contracts/compile/installation.h"

#include <algorithm>
#include <array>

#include "common/text.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {

Result<std::string> query_program(Launcher& launcher, Command command) {
  const std::string line = join(command.arguments, " ");
  command.own_session = true;
  STOKER_ASSIGN(const Output output, capture(launcher, std::move(command), Deadline::after(60s)));
  if (!output.status.success()) {
    return fail(Code::kUnsupported, "`{}` ended with {}", line, output.status.describe());
  }
  return output.out + output.err;
}

Result<std::vector<std::string>> libraries_of(Launcher& launcher, const std::string& program,
                                              const std::string& plugin) {
  // With this variable, the loader lists the libraries and does not run the program. A static
  // program does run, so it is given the harmless `--version`.
  Command command{.arguments = {program, "--version"},
                  .environment = Environment{{"LD_TRACE_LOADED_OBJECTS", "1"}}};
  if (!plugin.empty()) {
    // LD_PRELOAD is split at spaces, which the plugin's directory may contain, so run from there.
    command.directory = Path(plugin).parent_path();
    (*command.environment)["LD_PRELOAD"] = "./" + Path(plugin).filename().native();
  }
  STOKER_ASSIGN(const std::string listing, query_program(launcher, std::move(command)));
  std::vector<std::string> libraries;
  for (const std::string_view line : split(listing, '\n')) {
    const std::size_t start = line.find('/');
    const std::size_t end = line.rfind(" (0x");
    if (start < end && end != std::string_view::npos && !trim(line).starts_with("./")) {
      libraries.emplace_back(line.substr(start, end - start));
    }
  }
  return libraries;
}

Status add_program_files(Launcher& launcher, const std::string& program,
                         std::set<std::string>& files) {
  STOKER_ASSIGN(const auto file,
                local_file_system().open(program, OpenMode::kRead, Caching::kBuffered));
  std::array<std::byte, 4> magic{};
  STOKER_TRY(file->read_at(0, magic));
  if (text_of(magic) != "\177ELF") {
    return fail(Code::kUnsupported, "{} is a script, which could run anything", program);
  }
  STOKER_ASSIGN(std::vector<std::string> paths, libraries_of(launcher, program));
  paths.push_back(program);
  for (const std::string& path : paths) {
    if (path.starts_with('/') && FileStamp::of(path).is_file()) {
      files.insert(path);
    }
  }
  return {};
}

Status set_files(Installation& installation, const std::set<std::string>& files,
                 FileDependencies& dependencies) {
  std::multiset<std::string> parts;
  for (const std::string& file : files) {
    STOKER_ASSIGN(const Digest digest, dependencies.watch_and_digest(file));
    parts.insert(digest.hex() + Path(file).filename().native());
  }
  installation.name.digest = Digest::of(join({parts.begin(), parts.end()}, "/"));
  installation.files.assign(files.begin(), files.end());
  return {};
}

Result<Installation> memoize_installation(
    const Memo& memo, Installation installation,
    const std::function<Status(Installation&, FileDependencies&)>& identify) {
  const auto compute = [&](FileDependencies& dependencies) -> Result<Memo::Answer> {
    Installation found = installation;
    dependencies.watch("/etc/ld.so.cache");
    STOKER_TRY(identify(found, dependencies));
    Memo::Answer answer{found.name.digest.hex()};
    for (const auto* paths : {&found.files, &found.directories, &found.include_directories,
                              &found.other_include_directories}) {
      append(answer, *paths);
      answer.emplace_back();
    }
    return answer;
  };
  const ToolchainName& name = installation.name;
  std::vector<std::string> question{"installation 4", name.kind, name.program, name.search_path,
                                    installation.driver};
  append(question, name.components);
  STOKER_ASSIGN(const Memo::Answer answer, memo.get_or_compute(question, compute));
  installation.name.digest = Digest::from_hex(answer.at(0)).value_or(Digest{});
  auto start = answer.begin() + 1;
  for (auto* paths : {&installation.files, &installation.directories,
                      &installation.include_directories, &installation.other_include_directories}) {
    const auto gap = std::find(start, answer.end(), "");
    paths->assign(start, gap);
    start = gap + 1;
  }
  return installation;
}

}  // namespace stoker::compile
