#include "services/client/compile/installation.h"

#include <algorithm>

#include "common/text.h"
#include "services/client/compile/words.h"

namespace stoker::compile {

Result<std::string> ask(Launcher& launcher, Command command) {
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
  // A static program ignores the variable, and prints its version.
  STOKER_ASSIGN(const std::string listing,
                ask(launcher, {.arguments = {program, "--version"},
                               .environment = Environment{{"LD_TRACE_LOADED_OBJECTS", "1"},
                                                          {"LD_PRELOAD", plugin}}}));
  std::vector<std::string> libraries;
  for (const std::string_view line : split(listing, '\n')) {
    const std::size_t start = line.find('/');
    const std::size_t end = line.rfind(" (0x");
    if (start < end && end != std::string_view::npos) {
      libraries.emplace_back(line.substr(start, end - start));
    }
  }
  return libraries;
}

Result<Installation> recall_installation(
    const Memo& memo, Installation installation,
    const std::function<Status(Installation&, Evidence&)>& survey) {
  const auto work_out = [&](Evidence& evidence) -> Result<Memo::Answer> {
    Installation found = installation;
    evidence.watch("/etc/ld.so.cache");
    STOKER_TRY(survey(found, evidence));
    Memo::Answer answer{found.name.digest.hex()};
    append(answer, found.files);
    answer.emplace_back();
    append(answer, found.include_directories);
    return answer;
  };
  const ToolchainName& name = installation.name;
  STOKER_ASSIGN(const Memo::Answer answer, memo.recall({"installation 1", name.kind, name.program,
                                                        name.search_path, installation.driver},
                                                       work_out));
  const auto gap = std::ranges::find(answer, "");
  installation.name.digest = Digest::from_hex(answer.at(0)).value_or(Digest{});
  installation.files.assign(answer.begin() + 1, gap);
  installation.include_directories.assign(gap + 1, answer.end());
  return installation;
}

}  // namespace stoker::compile
