#include "services/object_store/key_lookup.h"

#include <algorithm>
#include <cstring>
#include <ctime>

#include "common/text.h"

namespace stoker::s3 {
namespace {

constexpr Duration kLongestLookup = 30s;
constexpr Bytes kLongestAnswer = kibibytes(256);
/// What the script below prints if its interpreter has no botocore.
constexpr std::string_view kNoBotocore = "no botocore\n";

/// Prints what the `aws` command would. The working directory is left off the module path.
constexpr const char* kBotocoreScript = R"(
import sys
sys.path[:] = filter(None, sys.path)
try:
    import botocore.session
except ImportError:
    print("no botocore")
    sys.exit(1)
try:
    found = botocore.session.get_session().get_credentials()
    keys = found and found.get_frozen_credentials()
except Exception as error:
    sys.exit(" ".join(str(error).split()) or repr(error))
if not keys:
    sys.exit("botocore found none")
expiry = getattr(found, "_expiry_time", None)
print("AWS_ACCESS_KEY_ID=" + keys.access_key)
print("AWS_SECRET_ACCESS_KEY=" + keys.secret_key)
print("AWS_SESSION_TOKEN=" + (keys.token or ""))
print("AWS_CREDENTIAL_EXPIRATION=" + (expiry.isoformat() if expiry else ""))
)";

/// It is never destroyed, since a thread may still look up keys while the process exits.
std::string& chosen_python() {
  static auto* const program = [] {
    const Result<Path> beside = find_program("python", program_directory().native());
    return new std::string(beside ? beside->native() : "python3");
  }();
  return *program;
}

/// Reads a time such as "2027-01-02T10:00:00.5+01:00".
std::optional<WallTime> parse_time(const std::string& text) {
  std::tm fields{};
  const char* const rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &fields);
  if (rest == nullptr) {
    return std::nullopt;
  }
  std::tm zone{};
  if (const char* const offset = std::strpbrk(rest, "+-")) {
    ::strptime(offset, "%z", &zone);
  }
  // The clock ends in the year 2262, and some tools say "never" with a later one.
  constexpr int kLastYear = 2200 - 1900;
  fields.tm_year = std::clamp(fields.tm_year, 0, kLastYear);
  return std::chrono::system_clock::from_time_t(::timegm(&fields) - zone.tm_gmtoff);
}

/// Runs a tool. The error is `NotFound` if it is not installed.
Result<Output> run_tool(const KeyLookup& lookup, std::vector<std::string> arguments) {
  const auto path = lookup.environment.find("PATH");
  const Result<Path> program =
      find_program(arguments[0], path == lookup.environment.end() ? "/usr/bin:/bin" : path->second);
  if (!program) {
    return Error{Code::kNotFound, program.error().message};
  }
  arguments[0] = *program;
  // A session of its own keeps it from the signals that preempt a job, whose last save needs it.
  return capture(local_launcher(),
                 {.arguments = std::move(arguments),
                  .environment = lookup.environment,
                  .directory = lookup.directory,
                  .own_session = true},
                 Deadline::after(kLongestLookup), kLongestAnswer);
}

bool is_missing(const Result<Output>& ran) { return !ran && ran.error().code == Code::kNotFound; }

}  // namespace

void use_python(std::string program) { chosen_python() = std::move(program); }

KeyLookup own_key_lookup() {
  std::error_code unknown;
  KeyLookup lookup{chosen_python(), current_environment(), std::filesystem::current_path(unknown)};
  // With these, the interpreter would take itself for one of the job's trainers.
  std::erase_if(lookup.environment,
                [](const auto& variable) { return variable.first.starts_with("STOKER_"); });
  return lookup;
}

// It goes by what the tools print, since a job that ignores SIGCHLD learns no exit status.
Result<FetchedKeys> fetch_keys(const KeyLookup& lookup) {
  Result<Output> ran = run_tool(lookup, {lookup.python, "-c", kBotocoreScript});
  if (is_missing(ran) || (ran && ran->out.ends_with(kNoBotocore))) {
    ran = run_tool(lookup, {"aws", "configure", "export-credentials", "--format", "env-no-export"});
    // Version 1 of the command lacks that subcommand, and answers with its usage.
    if (is_missing(ran) || (ran && ran->err.find("usage: aws") != std::string::npos)) {
      return fail(Code::kUnsupported,
                  "a role, SSO or credential_process needs botocore in {}, or the AWS command "
                  "line 2.9 or later",
                  lookup.python);
    }
  }
  STOKER_ASSIGN(const Output output, std::move(ran));
  Result<FetchedKeys> keys = parse_keys(output.out);
  if (!keys && !output.status.success()) {
    const std::string_view said = trim(output.err);
    return Error{Code::kPermissionDenied, said.empty()
                                              ? "the lookup ended with " + output.status.describe()
                                              : printable(said.substr(said.rfind('\n') + 1))};
  }
  return keys;
}

Result<FetchedKeys> parse_keys(std::string_view text) {
  Environment printed;
  for (const std::string_view line : split(text, '\n')) {
    if (const size_t equals = line.find('='); equals != std::string_view::npos) {
      printed.emplace(line.substr(0, equals), trim(line.substr(equals + 1)));
    }
  }
  FetchedKeys keys{printed["AWS_ACCESS_KEY_ID"], printed["AWS_SECRET_ACCESS_KEY"],
                   printed["AWS_SESSION_TOKEN"], parse_time(printed["AWS_CREDENTIAL_EXPIRATION"]),
                   std::string(text)};
  if (keys.key_id.empty() || keys.secret.empty()) {
    return fail(Code::kPermissionDenied, "the lookup printed no keys");
  }
  return keys;
}

}  // namespace stoker::s3
