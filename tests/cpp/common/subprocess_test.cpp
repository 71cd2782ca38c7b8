#include "common/process/subprocess.h"

#include <fcntl.h>

#include <csignal>

#include "common/fd.h"
#include "tests/cpp/support/expect.h"

namespace stoker::testing {
namespace {

Result<Output> run(Command command, Duration wait = 30s) {
  return capture(local_launcher(), std::move(command), Deadline::after(wait), kibibytes(64));
}

TEST(Subprocess, ArgumentsStayText) {
  EXPECT_EQ(must(run({.arguments = {"printf", "%s", "$(id); 'é'"}})).out, "$(id); 'é'");
}

TEST(Subprocess, ReportsExitStatusAndSignal) {
  const Output output = must(run({.arguments = {"sh", "-c", "echo oops >&2; exit 3"}}));
  EXPECT_EQ(output.status.code, 3);
  EXPECT_EQ(output.err, "oops\n");
  EXPECT_EQ(must(run({.arguments = {"sh", "-c", "kill -KILL $$"}})).status.signal, SIGKILL);
}

TEST(Subprocess, AMissingProgramIsAnErrorAndNotAnExitStatus) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "TSan turns vfork into fork, which does not wait for the program to start";
#endif
  EXPECT_TRUE(fails(run({.arguments = {"/no/such/program"}}), Code::kNotFound, "/no/such/program"));
  EXPECT_TRUE(fails(run({.arguments = {"no-such-program"}}), Code::kNotFound, "PATH"));
}

TEST(Subprocess, InheritsOnlyTheDescriptorsGiven) {
  const Fd null(::open("/dev/null", O_RDONLY));
  const Fd leaked(::fcntl(null.get(), F_DUPFD, 200));
  const Output output =
      must(run({.arguments = {"sh", "-c", "ls /proc/$$/fd; :"}, .descriptors = {{7, null.get()}}}));
  EXPECT_EQ(output.out, "0\n1\n2\n7\n");
}

TEST(Subprocess, IsStoppedAtItsDeadlineOrOutputLimit) {
  EXPECT_TRUE(fails(run({.arguments = {"sleep", "1000"}}, 20ms), Code::kTimeout));
  EXPECT_TRUE(fails(run({.arguments = {"yes"}}), Code::kOverloaded, "output limit"));
}

}  // namespace
}  // namespace stoker::testing
