// Jobs that are too long or too odd for a test to run. test_jobs_command.py has the real ones.

#include "services/stack/job_history.h"

#include <sstream>

#include "common/files/temporary_directory.h"
#include "common/json.h"
#include "services/cli/run_report.h"
#include "services/contracts/job/job_label.h"
#include "tests/cpp/support/expect.h"

namespace stoker {
namespace {

using testing::must;

/// Adds an attempt that trains for 3 s of its 4, and then hangs.
void add_hang(job::JobRecord& record) {
  job::AttemptRecord& attempt = record.attempts.emplace_back();
  attempt.cause = job::Cause::kHang;
  attempt.rank = 1;
  attempt.last_step = static_cast<std::int64_t>(record.attempts.size());
  attempt.exception = fmt::format("ValueError: {}", record.attempts.size());
  attempt.seconds = {.training = 3, .detecting = 1};
  attempt.seconds_lost = 1;
}

std::string report_of(const job::JobRecord& record, bool as_json) {
  std::istringstream no_lookups;
  return cli::report_run(no_lookups, record, as_json);
}

class JobHistory : public ::testing::Test {
 protected:
  JobHistory() { record_.id = "0123abcd"; }

  job::StoredJob only_job() const {
    const JobListing listing = read_jobs(home_, WhichJobs::kAll);
    EXPECT_EQ(listing.problems, std::vector<std::string>());
    EXPECT_EQ(listing.jobs.size(), 1);
    return listing.jobs.at(0);
  }

  TemporaryDirectory folder_ = must(TemporaryDirectory::create());
  Home home_ = must(Home::find(folder_.path() / "home"));
  JobPublisher publisher_{home_};
  job::JobRecord record_;
};

TEST_F(JobHistory, TotalsStayRightWhenOldAttemptsAreDropped) {
  for (int attempt = 1; attempt <= 1000; ++attempt) {
    add_hang(record_);
    if (attempt % 70 == 0 || attempt == 1000) {
      must(publisher_.publish(record_));
    }
  }
  const job::StoredJob stored = only_job();
  ASSERT_EQ(stored.record.attempts.size(), job::kMostAttemptsKept);
  EXPECT_EQ(stored.record.attempts.front().last_step, 901);
  EXPECT_EQ(stored.record.attempts.front().exception, "ValueError: 901");
  const job::AttemptTotals totals = stored.totals();
  EXPECT_EQ(totals.attempts, 1000);
  EXPECT_EQ(totals.failures(), 1000);
  EXPECT_EQ(totals.seconds_lost, 1000);
  EXPECT_EQ(totals.goodput(), 0.75);
}

TEST_F(JobHistory, TheLargestRecordCanBeReadBack) {
  // JSON takes six bytes for this character.
  const std::string worst(100'000, '\x01');
  record_.name = record_.gave_up = worst;
  record_.command.assign(3, worst);
  for (std::size_t attempt = 0; attempt < job::kMostAttemptsKept; ++attempt) {
    add_hang(record_);
    record_.attempts.back().ending = record_.attempts.back().exception = worst;
  }
  must(publisher_.publish(record_));
  const job::StoredJob stored = only_job();
  EXPECT_EQ(stored.record.name, worst.substr(0, 128));
  EXPECT_EQ(stored.record.attempts.back().exception, worst.substr(0, 1024));
}

TEST_F(JobHistory, OnlyTheFirstFailureIsReturnedAndLaterCallsTryAgain) {
  must(folder_.write("home", "a file where the home should be"));
  add_hang(record_);
  EXPECT_FALSE(publisher_.publish(record_));
  add_hang(record_);
  EXPECT_TRUE(publisher_.publish(record_));
  must(local_file_system().remove(home_.root()));
  add_hang(record_);
  must(publisher_.publish(record_));
  EXPECT_EQ(only_job().totals().attempts, 3);
}

TEST_F(JobHistory, TheReportLeadsWithGoodputAndStaysShort) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    add_hang(record_);
  }
  record_.attempts.back().exception = "ValueError: \x1b[2J\n\xff";
  const std::string text = report_of(record_, false);
  EXPECT_TRUE(
      text.starts_with("stoker: goodput 75.0%: 50.0 min of training in 66.7 min\n"
                       "stoker: the rest: detecting 16.7 min\n"
                       "stoker: 990 earlier attempts (990 hang) lost 16.5 min\n"
                       "stoker: attempt 991 lost 1.0 s: hang in rank 1 after step 991: "
                       "ValueError: 991\n"))
      << text;
  EXPECT_TRUE(text.ends_with("ValueError: \\x1b[2J\\n\xff\nstoker: nothing was compiled\n"));

  const auto json = nlohmann::json::parse(report_of(record_, true));
  EXPECT_EQ(json["goodput"], 0.75);
  EXPECT_EQ(json["restarts"], 999);
  EXPECT_EQ(json["attempts"].size(), job::kMostAttemptsKept);
  EXPECT_EQ(json["attempts"].back()["last_step"], 1000);
}

TEST(JobNames, AJobIsNamedForItsScriptAndNeverForAnotherArgument) {
  const auto name = [](const std::vector<std::string>& command) {
    return job::name_of_command(command);
  };
  EXPECT_EQ(name({"/usr/bin/python3", "-u", "src/train.py", "config.py"}), "train");
  EXPECT_EQ(name({"torchrun", "--nproc-per-node", "2", "train.py"}), "train");
  EXPECT_EQ(name({"python", "-m", "torch.distributed.run", "train.py"}), "train");
  EXPECT_EQ(name({"python", "-m", "lab.train", "config.py"}), "lab.train");
  EXPECT_EQ(name({"torchrun", "-m", "lab.train"}), "lab.train");
  EXPECT_EQ(name({"bash", "jobs/train.sh"}), "train");
  EXPECT_EQ(name({"sh", "-c", "python --token secret train.py"}), "sh");
  EXPECT_EQ(name({"python", "-c", "import secret.py"}), "python");
  EXPECT_EQ(name({"./trainer", "-m", "secret", "--key=secret.py"}), "trainer");
}

TEST(JobNames, ALongNameIsCutBetweenCharacters) {
  const std::string start(127, 'a');
  EXPECT_EQ(job::bounded_name(start + "é"), start);
  EXPECT_EQ(job::bounded_name("a\xff"), "a\uFFFD");
}

}  // namespace
}  // namespace stoker
