#include <CLI/CLI.hpp>

#include "common/text.h"
#include "services/cli/cache_reports.h"
#include "services/cli/commands.h"

namespace stoker::cli {
namespace {

using cache::Admin;

struct Arguments {
  bool json = false;
  Admin::Scope scope;
  std::string file;
  std::uint32_t limit = 20;
  bool undo = false;
  bool pinned = false;

  Format format() const { return json ? Format::kJson : Format::kText; }
};

/// Reports on standard error, once the work has taken long enough to wonder about.
Admin::Progress progress_reporter() {
  return [next = Deadline::after(2s)](std::string_view doing, std::uint64_t entries) mutable {
    if (next.expired()) {
      fmt::print(stderr, "{}: {} entries\n", doing, entries);
      next = Deadline::after(2s);
    }
  };
}

std::string namespace_problem(const std::string& space) {
  const Status valid = cache::check_namespace(space);
  return valid ? "" : valid.error().message;
}

Result<int> stats(Admin& admin, const Arguments& arguments) {
  STOKER_ASSIGN(const auto reply, admin.stats());
  print_stats(reply.get(), arguments.format());
  return 0;
}

Result<int> list(Admin& admin, const Arguments& arguments) {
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

Result<int> explain(Admin& admin, const Arguments& arguments) {
  STOKER_ASSIGN(const auto reply, admin.explain(arguments.scope, arguments.limit));
  print_misses(reply->getMisses(), arguments.format());
  return 0;
}

Result<int> verify(Admin& admin, const Arguments& arguments) {
  STOKER_ASSIGN(const auto swept, admin.sweep(arguments.scope, Admin::Action::VERIFY));
  print_verified(swept, arguments.format());
  return swept.damaged.empty() ? 0 : 1;
}

Result<int> pin(Admin& admin, const Arguments& arguments) {
  STOKER_ASSIGN(
      const auto swept,
      admin.sweep(arguments.scope, arguments.undo ? Admin::Action::UNPIN : Admin::Action::PIN));
  if (swept.entries == 0) {
    return fail(Code::kNotFound, "no key starts with '{}'; `stoker cache ls` shows what there is",
                printable(arguments.scope.prefix));
  }
  print_swept(arguments.undo ? "unpinned" : "pinned", swept, arguments.format());
  return 0;
}

Result<int> clear(Admin& admin, const Arguments& arguments) {
  const auto action = arguments.pinned ? Admin::Action::CLEAR_PINNED_TOO : Admin::Action::CLEAR;
  STOKER_ASSIGN(const auto swept, admin.sweep(arguments.scope, action));
  print_swept("cleared", swept, arguments.format());
  return 0;
}

Result<int> export_bundle(Admin& admin, const Arguments& arguments) {
  STOKER_ASSIGN(const auto moved,
                admin.export_to(local_file_system(), arguments.file, arguments.scope));
  print_exported(moved, arguments.format());
  return 0;
}

Result<int> import_bundle(Admin& admin, const Arguments& arguments) {
  STOKER_ASSIGN(const auto moved,
                admin.import_from(local_file_system(), arguments.file, arguments.scope.space));
  print_imported(moved, arguments.format());
  return 0;
}

/// Adds the subcommands of `stoker cache`, which share one set of arguments.
struct Group {
  Commands& commands;
  CLI::App& parent;
  std::shared_ptr<Arguments> arguments = std::make_shared<Arguments>();

  CLI::App& add(const std::string& name, const std::string& purpose, const std::string& example,
                Result<int> (*run)(Admin&, const Arguments&)) const {
    const auto action = [run, given = arguments]() -> Result<int> {
      if (given->scope.space.empty()) {
        STOKER_ASSIGN(given->scope.space, cache::namespace_from_environment(""));
      }
      STOKER_ASSIGN(Admin admin, Admin::open({}, progress_reporter()));
      return run(admin, *given);
    };
    CLI::App& command = commands.add(name, purpose, "stoker cache " + example, action, &parent);
    command.add_flag("--json", arguments->json, "Print JSON");
    return command;
  }

  CLI::App& scoped(CLI::App& command) const {
    command.add_option("prefix", arguments->scope.prefix, "Only the keys that start with this");
    command
        .add_option("--namespace", arguments->scope.space,
                    "Only this namespace; by default $STOKER_CACHE_NAMESPACE, or all")
        ->check(namespace_problem);
    return command;
  }
};

}  // namespace

void add_cache_commands(Commands& commands) {
  const Group group{commands, commands.group("cache", "Inspect, move and trim the cache")};
  Arguments& arguments = *group.arguments;

  group.add("stats", "Show the cache's size, hits and misses", "stats", stats);
  group.scoped(group.add("ls", "List entries", "ls --json", list));
  group.scoped(group.add("explain", "Say why recent lookups missed", "explain -n 5", explain))
      .add_option("-n,--limit", arguments.limit, "How many misses, newest first")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  group.scoped(group.add("verify", "Check entries against their digests, and remove bad ones",
                         "verify", verify));
  group
      .scoped(group.add("pin", "Keep the present entries from eviction and from `clear`",
                        "pin --namespace release-3", pin))
      .add_flag("--undo", arguments.undo, "Unpin them");
  group.scoped(group.add("clear", "Remove entries and free their disk", "clear blob/", clear))
      .add_flag("--pinned", arguments.pinned, "Remove pinned entries too");

  CLI::App& exporting =
      group.add("export", "Write entries to one file", "export warm.stoker", export_bundle);
  exporting.add_option("file", arguments.file, "The bundle to write")->required();
  group.scoped(exporting);

  CLI::App& importing = group.add("import", "Add the entries of a bundle that you trust",
                                  "import warm.stoker", import_bundle);
  importing.add_option("file", arguments.file, "The bundle to read")->required();
  importing
      .add_option("--namespace", arguments.scope.space,
                  "Put every entry in this namespace, and not the one it came from")
      ->check(namespace_problem);
}

}  // namespace stoker::cli
