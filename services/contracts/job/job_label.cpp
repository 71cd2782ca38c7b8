#include "services/contracts/job/job_label.h"

#include <fstream>
#include <vector>

#include "common/process/subprocess.h"
#include "services/contracts/job/stored_job.h"

namespace stoker::job {

std::string name_of_command(std::span<const std::string> command) {
  if (command.empty()) {
    return "";
  }
  const std::string program = Path(command[0]).filename();
  const bool runs_modules =
      program.starts_with("python") || program == "torchrun" || program == "accelerate";
  for (std::string_view before; const std::string& word : command) {
    if (before == "-m" && runs_modules && !word.starts_with("torch.distributed.") &&
        !word.starts_with("accelerate.")) {
      return bounded_name(word);
    }
    // What follows -c is code, and a word with = in it is a setting.
    if ((word.ends_with(".py") || word.ends_with(".sh")) && before != "-c" &&
        word.find_first_of("=\n") == std::string::npos) {
      return bounded_name(Path(word).stem().native());
    }
    before = word;
  }
  return bounded_name(program);
}

JobLabel label_of_this_process() {
  JobLabel label{environment_variable("STOKER_RUN_ID").value_or(""),
                 environment_variable("STOKER_JOB_NAME").value_or("")};
  if (label.name.empty()) {
    std::vector<std::string> command;
    std::ifstream words("/proc/self/cmdline");
    for (std::string word; std::getline(words, word, '\0');) {
      command.push_back(word);
    }
    label.name = name_of_command(command);
  }
  return label;
}

}  // namespace stoker::job
