#include "common/files/file_system.h"

#include <unistd.h>

#include "common/resources.h"
#include "common/shared_memory.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

TEST(FileSystem, FailedReplaceNamesThePathAndLeavesNoDraft) {
  const TempDir folder;
  FileSystem& files = local_file_system();
  const Path taken = folder.write("taken/inner", "").parent_path();
  EXPECT_TRUE(fails(files.replace(taken, bytes_of("new"), Durability::kSynced),
                    Code::kInvalidArgument, taken.native()));
  EXPECT_EQ(must(files.list(folder.path())), std::vector<std::string>{"taken"});
}

TEST(FileSystem, AFileOverTheLimitIsRefused) {
  const TempDir folder;
  const Path file = folder.write("file", "12345");
  EXPECT_EQ(must(read_file(local_file_system(), file, Bytes{5})), "12345");
  EXPECT_TRUE(
      fails(read_file(local_file_system(), file, Bytes{4}), Code::kInvalidArgument, "limit"));
}

TEST(FileSystem, DirectReadStopsAtAnUnalignedEnd) {
  const TempDir folder;
  const auto file = must(local_file_system().open(folder.write("file", std::string(5000, 'x')),
                                                  OpenMode::kRead, Caching::kDirect));
  const SharedMemory buffer = must(SharedMemory::create("test", kibibytes(16)));
  EXPECT_EQ(must(file->read_at(0, buffer.bytes())), 5000);
}

TEST(SharedMemory, IsSharedAndCannotBeShrunk) {
  const SharedMemory mine = must(SharedMemory::create("test", Bytes{100}));
  const SharedMemory theirs =
      must(SharedMemory::map(must(duplicate(mine.descriptor())), SharedMemory::Access::kRead));
  mine.bytes()[99] = std::byte{7};
  EXPECT_EQ(theirs.bytes()[99], std::byte{7});
  EXPECT_NE(::ftruncate(theirs.descriptor(), 0), 0);
}

TEST(SharedMemory, AnUnsealedDescriptorIsRefused) {
  EXPECT_TRUE(fails(SharedMemory::map(must(make_pipe()).read, SharedMemory::Access::kRead),
                    Code::kInvalidArgument));
}

TEST(Resources, AnAncestorCgroupsLimitsApply) {
  const TempDir root;
  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  root.write("sys/fs/cgroup/job/memory.max", "1048576\n");
  root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(usable_cpus(root.path()), 1);
  EXPECT_EQ(usable_memory(root.path()), mebibytes(1));
}

TEST(Resources, VersionOneCgroupsApply) {
  const TempDir root;
  root.write("proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1048576\n");
  EXPECT_EQ(usable_cpus(root.path()), 1);
  EXPECT_EQ(usable_memory(root.path()), mebibytes(1));
}

}  // namespace
}  // namespace stoker::testing
