#include <fmt/chrono.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>

#include "common/text.h"
#include "services/cli/checkpoints/library_checkpoints.h"
#include "services/cli/checkpoints/model_folder.h"
#include "services/cli/checkpoints/removal.h"
#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "services/cli/progress.h"
#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/restore.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/object_store/storage.h"
#include "services/object_store/url.h"

namespace stoker::cli {
namespace {

using namespace checkpoint;

struct CheckpointArguments {
  std::string directory;
  std::optional<int64_t> step;
  bool json = false;
  std::string output;
  ExportOptions selection;
  std::string like;
  std::string shard_size = "5GiB";
  std::vector<int64_t> steps;
};

void print(const Json& report) {
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

/// A directory's steps or, if it has none, its checkpoints in a library's format.
struct Found : Listing {
  bool is_of_library = false;
};

std::string label_of_step(const Step& step) {
  return step.save.step == kNoNumber ? printable(step.path.filename().native())
                                     : fmt::format("step {}", step.save.step);
}

Json number_of(const Step& step) {
  return step.save.step == kNoNumber ? Json() : Json(step.save.step);
}

/// Runs `read`, showing how much of the step it has got through.
template <typename Read>
auto read_showing_progress(std::string_view doing, const Step& step, const Read& read) {
  const std::string text = fmt::format("{} {}", doing, label_of_step(step));
  ProgressLine line(text);
  Bytes done;
  return read([&](Bytes more) {
    done += more;
    line.set(fmt::format("{}: {} of {}", text, done, step.size));
  });
}

Status wait_for_stager(const CheckpointArguments& arguments) {
  const ProgressLine line("waiting for the stager's pending writes");
  return await_queued_writes(Stack(), arguments.directory);
}

/// The steps of a directory, or the one checkpoint that it is.
Result<Found> find_steps(const CheckpointArguments& arguments) {
  FileSystem& files = s3::process_storage();
  const bool is_local = !s3::is_url(arguments.directory);
  Found listing;
  if (std::error_code ignored;
      !is_local || !std::filesystem::is_regular_file(arguments.directory, ignored)) {
    STOKER_TRY(with_retries([&] { return files.list(arguments.directory); }));
    STOKER_ASSIGN(Listing steps, list_steps({}, files, arguments.directory));
    listing = {std::move(steps)};
  }
  if (is_local && listing.steps.empty()) {
    STOKER_ASSIGN(listing.steps, find_library_checkpoints(arguments.directory));
    listing.is_of_library = !listing.steps.empty();
  }
  if (arguments.step) {
    std::erase_if(listing.steps,
                  [&](const Step& step) { return step.save.step != *arguments.step; });
    if (listing.steps.empty()) {
      return fail(Code::kNotFound, "{} holds no step {}", arguments.directory, *arguments.step);
    }
  }
  return listing;
}

bool is_stored(const Step& step) { return step.readable() && step.status != StepStatus::kStaged; }

std::string saved_at(const Step& step) {
  const auto seconds = static_cast<std::time_t>(to_seconds(Duration(step.save.saved_at)));
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(seconds));
}

/// A NaN or an infinity becomes null.
Json metrics_as_json(const Step& step) {
  Json metrics = Json::object();
  for (const auto& [name, metric] : step.save.quality.metrics) {
    metrics[name] = std::visit([](const auto& value) { return Json(value); }, metric);
  }
  return metrics;
}

std::string metrics_as_text(const Step& step) {
  std::vector<std::string> words;
  for (const auto& [name, metric] : step.save.quality.metrics) {
    const auto* real = std::get_if<double>(&metric);
    const auto text = [](const auto& value) { return fmt::to_string(value); };
    words.push_back(name + "=" +
                    (real != nullptr ? fmt::format("{:.6g}", *real) : std::visit(text, metric)));
  }
  return printable(fmt::to_string(fmt::join(words, " ")));
}

Json step_as_json(const Step& step, const Found& listing) {
  return {{"step", number_of(step)},
          {"status", status_name(step)},
          {"path", step.path.native()},
          {"saved_at", step.readable() ? Json(saved_at(step)) : Json()},
          {"world_size",
           step.readable() && !listing.is_of_library ? Json(step.save.world_size) : Json()},
          {"bytes", is_stored(step) ? Json(step.size.count) : Json()},
          {"metrics", metrics_as_json(step)},
          {"in_memory", step.in_memory},
          {"abandoned", is_abandoned(step, listing.rewinds)},
          {"problem", step.problem ? Json(step.problem->message) : Json()}};
}

std::string note_on(const Step& step, const Found& listing) {
  if (step.problem) {
    return printable(step.problem->message);
  }
  if (listing.is_of_library) {
    return printable(step.path.filename().native());
  }
  if (is_abandoned(step, listing.rewinds)) {
    return "abandoned by a rewind";
  }
  if (step.is_known_damaged) {
    return "found damaged";
  }
  if (step.path.filename() == before_nans_name(step.save)) {
    return fmt::format("saved before the NaNs; in {}", step.path.filename());
  }
  if (step.has_failed) {
    return "its write failed, so it lasts only until the stager frees it or stops";
  }
  return step.in_memory ? "in memory" : step.nans.keys.empty() ? "" : "has NaNs";
}

Result<int> list_checkpoints(const CheckpointArguments& arguments) {
  STOKER_ASSIGN(const Found listing, find_steps(arguments));
  const std::vector<Step>& steps = listing.steps;
  if (arguments.json) {
    Json described = Json::array();
    for (const Step& step : steps) {
      described.push_back(step_as_json(step, listing));
    }
    print({{"steps", described}});
    return 0;
  }
  static constexpr std::string_view kRow = "{:>10}  {:<10}  {:<20}  {:>5}  {:>10}  {}\n";
  fmt::print(kRow, "STEP", "STATUS", "SAVED", "RANKS", "SIZE", "NOTE");
  for (const Step& step : steps) {
    std::string note = note_on(step, listing);
    if (!step.save.quality.metrics.empty()) {
      note += (note.empty() ? "" : "; ") + metrics_as_text(step);
    }
    fmt::print(
        kRow, step.save.step == kNoNumber ? "-" : std::to_string(step.save.step), status_name(step),
        step.readable() ? saved_at(step) : "-",
        step.readable() && !listing.is_of_library ? std::to_string(step.save.world_size) : "-",
        is_stored(step) ? to_string(step.size) : "-", note);
  }
  if (steps.empty()) {
    fmt::print(stderr,
               "stoker: {} holds no step; give the directory that a Checkpointer was given\n",
               printable(arguments.directory));
  }
  return 0;
}

/// Returns what is wrong with a step in storage, or nothing if it has no checksums to go by or has
/// been removed. A failure to read says nothing about the step, so it is returned as an error.
Result<std::optional<std::vector<Error>>> find_damage(const Step& step, bool is_of_library) {
  if (!is_stored(step) && !step.problem) {
    return std::nullopt;
  }
  std::vector<Error> problems =
      read_showing_progress("verifying", step, [&](const Progress& progress) {
        if (is_of_library) {
          return step.problem ? std::vector{*step.problem}
                              : verify_library_checkpoint(step.path, progress);
        }
        const auto snapshot = Snapshot::open(s3::process_storage(), step, std::nullopt);
        return snapshot ? (*snapshot)->verify(progress) : std::vector{snapshot.error()};
      });
  for (const Error& problem : problems) {
    if (!is_damage(problem) && problem.code != Code::kUnsupported) {
      return within("cannot verify " + label_of_step(step), problem);
    }
  }
  if (std::ranges::count(problems, Code::kNotFound, &Error::code) != 0) {
    return std::nullopt;
  }
  if (!is_of_library) {
    record_damage(s3::process_storage(), step, !problems.empty());
  }
  return problems;
}

Result<int> verify_checkpoints(const CheckpointArguments& arguments) {
  STOKER_TRY(wait_for_stager(arguments));
  STOKER_ASSIGN(const Found listing, find_steps(arguments));
  Json verdicts = Json::array();
  const Step* newest_intact = nullptr;
  bool any_damaged = false;
  for (const Step& step : listing.steps) {
    STOKER_ASSIGN(const std::optional<std::vector<Error>> problems,
                  find_damage(step, listing.is_of_library));
    const bool intact = problems && problems->empty();
    any_damaged = any_damaged || (problems && !intact);
    if (intact && newest_intact == nullptr) {
      newest_intact = &step;
    }
    std::string_view status = intact ? "intact" : "damaged";
    if (!problems) {
      status = is_stored(step) ? "pruned" : to_string(step.status);
    }
    verdicts.push_back({{"step", number_of(step)},
                        {"status", status},
                        {"path", step.path.native()},
                        {"problems", Json::array()}});
    if (!arguments.json) {
      fmt::print(
          "{}: {}{}\n",
          listing.is_of_library ? printable(step.path.filename().native()) : label_of_step(step),
          status,
          !problems                ? ", not checked"
          : step.nans.has_diverged ? ", but diverged"
                                   : "");
    }
    for (const Error& problem : problems.value_or(std::vector<Error>())) {
      verdicts.back()["problems"].push_back(problem.message);
      if (!arguments.json) {
        fmt::print("  {}\n", printable(problem.message));
      }
    }
  }
  if (arguments.json) {
    print({{"steps", verdicts},
           {"newest_intact", newest_intact != nullptr ? number_of(*newest_intact) : Json()}});
  } else if (any_damaged && newest_intact != nullptr && newest_intact->save.step != kNoNumber) {
    fmt::print("The newest intact step is {}.\n", newest_intact->save.step);
  }
  if (!any_damaged && newest_intact == nullptr) {
    return fail(Code::kNotFound, "{} holds no step that Stoker has committed", arguments.directory);
  }
  return any_damaged ? 1 : 0;
}

Result<int> export_step(const CheckpointArguments& arguments) {
  STOKER_TRY(wait_for_stager(arguments));
  STOKER_ASSIGN(const Found listing, find_steps(arguments));
  if (listing.is_of_library) {
    return fail(Code::kUnsupported,
                "{} is in another library's format, and export takes only a Checkpointer's steps",
                arguments.directory);
  }
  STOKER_ASSIGN(const Path output, canonical_path(arguments.output));
  if (const std::string name = output.filename();
      name == kManifestName || is_stock_metadata_name(name) || is_stock_data_name(name) ||
      parse_part_file_name(name)) {
    return fail(Code::kInvalidArgument,
                "{} has the name of a checkpoint's own file; choose another", output);
  }
  STOKER_ASSIGN(const auto candidates,
                steps_to_try(arguments.directory, {static_cast<const Listing*>(&listing), 1}, 0,
                             arguments.step));
  if (candidates.empty()) {
    return fail(Code::kNotFound, "{} holds no checkpoint", arguments.directory);
  }
  // An export never falls back to an older step, because in a script nobody would read the warning.
  if (const std::optional<Error>& problem = candidates.front().problem) {
    return *problem;
  }
  const Step& step = candidates.front().step;
  FileSystem& files = s3::process_storage();
  STOKER_ASSIGN(const auto snapshot, Snapshot::open(files, step, Stack()));
  STOKER_ASSIGN(const Bytes shard_size, parse_bytes(arguments.shard_size));
  const auto write = [&](const Progress& progress) {
    return arguments.like.empty()
               ? export_safetensors(*snapshot, files, output, arguments.selection, progress)
               : export_model_folder(*snapshot, files, output, arguments.selection,
                                     {arguments.like, shard_size}, progress);
  };
  STOKER_ASSIGN(const Exported exported, read_showing_progress("exporting", step, write));
  if (arguments.json) {
    print({{"step", step.save.step},
           {"path", output.native()},
           {"tensors", exported.tensors},
           {"bytes", exported.size.count},
           {"values_left_out", exported.values_left_out}});
  } else {
    fmt::print(
        "Wrote {} tensors of step {} to {} as safetensors ({}); left out {} values that are no "
        "tensors.\n",
        exported.tensors, step.save.step, printable(output.native()), exported.size,
        exported.values_left_out);
  }
  return 0;
}

Result<int> rewind(const CheckpointArguments& arguments) {
  // The run may be another user's, who must be able to read the files that record this. They hold
  // nothing of the state, and their folder keeps its mode.
  ::umask(::umask(0) & 022U);
  STOKER_ASSIGN(const auto writer, Writer::create({}, {.directory = arguments.directory}));
  const auto check = [](const Step& step) -> Status {
    STOKER_ASSIGN(const auto problems, find_damage(step, /*is_of_library=*/false));
    return problems && !problems->empty() ? problems->front() : Status();
  };
  STOKER_TRY(restore_step(*writer, {.step = arguments.step, .rewind = true},
                          {.fill = check, .only_checks = true}));
  STOKER_TRY(writer->close(Ending::kFinished));
  fmt::print("Step {} is now the newest in {}.\n", *arguments.step, printable(arguments.directory));
  return 0;
}

Result<int> remove_steps(const CheckpointArguments& arguments) {
  STOKER_TRY(wait_for_stager(arguments));
  STOKER_ASSIGN(const Found listing, find_steps(arguments));
  std::vector<const Step*> chosen;
  for (const int64_t number : std::set(arguments.steps.begin(), arguments.steps.end())) {
    const size_t before = chosen.size();
    for (const Step& step : listing.steps) {
      if (step.save.step != number || number == kNoNumber) {
        continue;
      }
      if (step.status == StepStatus::kStaged) {
        return fail(Code::kUnavailable, "step {} is not in storage yet, so no step was removed",
                    number);
      }
      chosen.push_back(&step);
    }
    if (chosen.size() == before) {
      return fail(Code::kNotFound, "{} holds no step {}, so no step was removed",
                  arguments.directory, number);
    }
  }
  for (const Step* step : chosen) {
    STOKER_TRY(listing.is_of_library ? remove_library_checkpoint(*step)
                                     : remove_stored_step(s3::process_storage(), *step));
    fmt::print("Removed {}.\n", printable(step->path.native()));
  }
  return 0;
}

}  // namespace

void add_checkpoint_commands(Commands& commands) {
  const auto arguments = std::make_shared<CheckpointArguments>();
  CLI::App& group =
      commands.group("checkpoint", "List, verify, export, rewind and remove checkpoints",
                     "stoker checkpoint ls runs/gpt2");
  const auto add = [&](const std::string& name, const std::string& purpose,
                       const std::string& example, auto action) -> CLI::App& {
    CLI::App& command =
        commands.add(name, purpose, example, [=] { return action(*arguments); }, &group);
    command.add_option("DIR", arguments->directory, "A directory of checkpoints, or one of them")
        ->required();
    command.add_option("--step", arguments->step, "Only this step")->type_name("N");
    command.add_flag("--json", arguments->json, "Report as JSON");
    return command;
  };
  add("ls", "List steps, most recently saved first", "stoker checkpoint ls runs/gpt2",
      list_checkpoints);
  add("verify", "Check every stored byte against its checksum; exits with 1 on damage",
      "stoker checkpoint verify runs/gpt2 --step 1200", verify_checkpoints);
  CLI::App& exporter =
      add("export", "Write the newest step's tensors as safetensors",
          "stoker checkpoint export runs/gpt2 --prefix model. -o model.safetensors", export_step);
  exporter
      .add_option("-o,--output,FILE", arguments->output,
                  "The file to write, or with --like the folder")
      ->type_name("FILE")
      ->required();
  CLI::Option* const prefix =
      exporter.add_option("--prefix", arguments->selection.prefix,
                          "Only keys that start with this, which is taken off");
  CLI::Option* const like =
      exporter
          .add_option("--like", arguments->like,
                      "Write a folder for from_pretrained, with this model's config and tokenizer")
          ->type_name("FOLDER")
          ->needs(prefix);
  exporter
      .add_option("--shard-size", arguments->shard_size,
                  "The most in one file of that folder; 5GiB by default")
      ->type_name("SIZE")
      ->needs(like);
  exporter.add_option("--rank", arguments->selection.rank, "Whose per-rank tensors; 0 by default")
      ->type_name("N");
  CLI::App& rewinder = commands.add(
      "rewind", "Check a step and make it the newest for good, abandoning higher ones",
      "stoker checkpoint rewind runs/gpt2 1200", [=] { return rewind(*arguments); }, &group);
  rewinder.add_option("DIR", arguments->directory, "A directory of steps")->required();
  rewinder.add_option("STEP", arguments->step, "The step to go back to")
      ->type_name("N")
      ->required();
  CLI::App& remover = commands.add(
      "rm", "Remove steps for good", "stoker checkpoint rm runs/gpt2 100 200",
      [=] { return remove_steps(*arguments); }, &group);
  remover.add_option("DIR", arguments->directory, "A directory of steps")->required();
  remover.add_option("STEP", arguments->steps, "The steps to remove")->type_name("N")->required();
}

}  // namespace stoker::cli
