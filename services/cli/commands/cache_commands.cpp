#include <CLI/CLI.hpp>

#include "common/text.h"
#include "services/cli/cache_reports.h"
#include "services/cli/commands/commands.h"
#include "services/cli/progress.h"

namespace stoker::cli {
namespace {

using cache::Admin;

struct CacheArguments {
  bool json = false;
  Admin::Selection scope;
  std::string file;
  std::uint32_t limit = 20;
  bool undo = false;
  bool pinned = false;

  Format format() const { return json ? Format::kJson : Format::kText; }
};

/// Runs work that grows with the cache, showing how far it has got.
template <typename Work>
std::invoke_result_t<Work, Admin&> showing_progress(const std::string& task, const Work& work) {
  ProgressLine line(task);
  const auto note = [&](std::string_view doing, std::uint64_t entries) {
    line.set(fmt::format("{}: {} entries", doing == "working" ? task : doing, entries));
  };
  STOKER_ASSIGN(Admin admin, Admin::open({}, note));
  return work(admin);
}

Result<Admin::SweepResult> sweep(const std::string& task, const CacheArguments& arguments,
                                 Admin::Action action) {
  return showing_progress(task, [&](Admin& admin) { return admin.sweep(arguments.scope, action); });
}

std::string namespace_problem(const std::string& space) {
  const Status valid = cache::check_namespace(space);
  return valid ? "" : valid.error().message;
}

Result<int> stats(const CacheArguments& arguments) {
  STOKER_ASSIGN(Admin admin, Admin::open({}));
  STOKER_ASSIGN(const auto reply, admin.stats());
  print_stats(reply.get(), arguments.format());
  return 0;
}

Result<int> list_entries(const CacheArguments& arguments) {
  STOKER_ASSIGN(Admin admin, Admin::open({}));
  EntryPrinter printer(arguments.format());
  STOKER_TRY(admin.list(arguments.scope, false, [&](Admin::Entries entries) {
    for (const auto entry : entries) {
      printer.print(entry);
    }
    return Status();
  }));
  printer.finish();
  return 0;
}

Result<int> explain(const CacheArguments& arguments) {
  const auto ask = [&](Admin& admin) { return admin.explain(arguments.scope, arguments.limit); };
  STOKER_ASSIGN(const auto reply, showing_progress("comparing keys", ask));
  print_misses(reply->getMisses(), arguments.format());
  return 0;
}

Result<int> verify_entries(const CacheArguments& arguments) {
  STOKER_ASSIGN(const auto swept, sweep("verifying", arguments, Admin::Action::VERIFY));
  print_verified(swept, arguments.format());
  return swept.damaged.empty() ? 0 : 1;
}

Result<int> pin(const CacheArguments& arguments) {
  STOKER_ASSIGN(const auto swept, arguments.undo
                                      ? sweep("unpinning", arguments, Admin::Action::UNPIN)
                                      : sweep("pinning", arguments, Admin::Action::PIN));
  if (swept.entries == 0) {
    return fail(Code::kNotFound, "no key starts with '{}'; `stoker cache ls` shows what there is",
                printable(arguments.scope.prefix));
  }
  print_swept(arguments.undo ? "unpinned" : "pinned", swept, arguments.format());
  return 0;
}

Result<int> clear(const CacheArguments& arguments) {
  const auto action = arguments.pinned ? Admin::Action::CLEAR_PINNED_TOO : Admin::Action::CLEAR;
  STOKER_ASSIGN(const auto swept, sweep("clearing", arguments, action));
  print_swept("cleared", swept, arguments.format());
  return 0;
}

Result<int> export_bundle(const CacheArguments& arguments) {
  const auto write = [&](Admin& admin) {
    return admin.export_to(local_file_system(), arguments.file, arguments.scope);
  };
  STOKER_ASSIGN(const auto moved, showing_progress("exporting", write));
  print_exported(moved, arguments.format());
  return 0;
}

Result<int> import_bundle(const CacheArguments& arguments) {
  const auto read = [&](Admin& admin) {
    return admin.import_from(local_file_system(), arguments.file, arguments.scope.space);
  };
  STOKER_ASSIGN(const auto moved, showing_progress("checking", read));
  print_imported(moved, arguments.format());
  return 0;
}

/// Adds the subcommands of `stoker cache`, which share one set of arguments.
struct Group {
  Commands& commands;
  CLI::App& parent;
  std::shared_ptr<CacheArguments> arguments = std::make_shared<CacheArguments>();

  CLI::App& add(const std::string& name, const std::string& purpose, const std::string& example,
                Result<int> (*run)(const CacheArguments&)) const {
    const auto action = [run, given = arguments]() -> Result<int> {
      if (given->scope.space.empty()) {
        STOKER_ASSIGN(given->scope.space, cache::namespace_from_environment(""));
      }
      return run(*given);
    };
    CLI::App& command = commands.add(name, purpose, "stoker cache " + example, action, &parent);
    command.add_flag("--json", arguments->json, "Report as JSON");
    return command;
  }

  CLI::App& scoped(CLI::App& command) const {
    command.add_option("PREFIX", arguments->scope.prefix, "Only the keys that start with this");
    command
        .add_option("--namespace", arguments->scope.space,
                    "Only this namespace; by default $STOKER_CACHE_NAMESPACE, or all")
        ->type_name("NAME")
        ->check(namespace_problem);
    return command;
  }
};

}  // namespace

void add_cache_commands(Commands& commands) {
  const Group group{commands, commands.group("cache", "Inspect, move and trim the cache",
                                             "stoker cache explain torch/")};
  CacheArguments& arguments = *group.arguments;

  group.add("stats", "Show the cache's size, hits and misses", "stats", stats);
  group.scoped(group.add("ls", "List entries", "ls --json", list_entries));
  group.scoped(group.add("explain", "Say why recent lookups missed", "explain -n 5", explain))
      .add_option("-n,--limit", arguments.limit, "How many misses, newest first")
      ->type_name("N")
      ->check(CLI::Range(1, 1000).description(""))
      ->capture_default_str();
  group.scoped(group.add("verify", "Remove entries that fail their digests; exits with 1 if any do",
                         "verify", verify_entries));
  group
      .scoped(group.add("pin", "Keep the present entries from eviction and from `clear`",
                        "pin --namespace release-3", pin))
      .add_flag("--undo", arguments.undo, "Unpin them");
  group.scoped(group.add("clear", "Remove entries and free their disk", "clear torch/", clear))
      .add_flag("--pinned", arguments.pinned, "Remove pinned entries too");

  CLI::App& exporting =
      group.add("export", "Write entries to one file", "export warm.stoker", export_bundle);
  exporting.add_option("FILE", arguments.file, "The bundle to write")->required();
  group.scoped(exporting);

  CLI::App& importing = group.add("import", "Add the entries of a bundle that you trust",
                                  "import warm.stoker", import_bundle);
  importing.add_option("FILE", arguments.file, "The bundle to read")->required();
  importing
      .add_option("--namespace", arguments.scope.space,
                  "Put every entry in this namespace, and not the one it came from")
      ->type_name("NAME")
      ->check(namespace_problem);
}

}  // namespace stoker::cli
