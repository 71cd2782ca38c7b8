#include <numeric>

#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/stack/connect.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

using Client = Job;

template <class T>
NamedTensor named(std::string name, std::vector<T>& data, const Shape& shape,
                  const Shape* strides = nullptr) {
  return {std::move(name),
          {.data = data.data(),
           .ndim = static_cast<int32_t>(shape.size()),
           .dtype = dlpack::data_type_of<T>(),
           .shape = shape.data(),
           .strides = strides != nullptr ? strides->data() : nullptr}};
}

TEST_F(Client, StridedOffsetAndEmptyTensorsComeBackExactly) {
  std::vector<int16_t> grid(12);
  std::iota(grid.begin(), grid.end(), 0);
  std::vector<double> none;
  const Shape shape{3, 2};
  const Shape transposed{1, 4};
  const Shape empty{0, 5};
  std::vector tensors{named("view", grid, shape, &transposed), named("none", none, empty)};
  tensors[0].tensor.byte_offset = sizeof(int16_t);
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  EXPECT_FALSE(must(checkpointer.restore(tensors)));
  must(checkpointer.save(3, tensors));
  grid.assign(grid.size(), -1);
  must(checkpointer.close());

  std::vector<int16_t> dense(6);
  EXPECT_EQ(must(checkpointer.restore(std::array{named("view", dense, shape)}))->step, 3);
  EXPECT_EQ(dense, (std::vector<int16_t>{1, 5, 2, 6, 3, 7}));
  must(checkpointer.restore(tensors));
  EXPECT_EQ(grid, (std::vector<int16_t>{-1, 1, 2, 3, -1, 5, 6, 7, -1, -1, -1, -1}));
}

TEST_F(Client, StateThatGrowsPastManyWriteWindowsComesBackFromMemoryAndStorage) {
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  std::vector<uint32_t> data;
  Shape shape;
  for (const int64_t size : {7, 5'000'003}) {
    data.resize(size);
    std::iota(data.begin(), data.end(), 1);
    shape = {size};
    must(must(checkpointer.save(size, std::array{named("a", data, shape), named("b", data, shape)}))
             .wait());
  }
  for (const Source source : {Source::kMemory, Source::kStorage}) {
    std::vector<uint32_t> back(data.size());
    EXPECT_EQ(must(checkpointer.restore(std::array{named("b", back, shape)}))->source, source);
    EXPECT_TRUE(back == data);
    must(checkpointer.close());
  }
}

TEST_F(Client, EveryMismatchIsReportedBeforeAnythingIsOverwritten) {
  std::vector<float> a{1, 2};
  std::vector<int32_t> other_type{5, 6};
  const Shape two{2};
  const Shape one{1};
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  must(
      checkpointer.save(1, std::array{named("a", a, two), named("b", a, two), named("c", a, two)}));
  a = {8, 9};

  const auto restored = checkpointer.restore(std::array{
      named("a", a, two), named("b", other_type, two), named("c", a, one), named("d", a, one)});
  EXPECT_TRUE(fails(restored, Code::kInvalidArgument,
                    "'b' was saved as float32 [2] and is wanted as int32 [2]; 'c' was saved as "
                    "float32 [2] and is wanted as float32 [1]; it has no tensor 'd'"));
  EXPECT_EQ(a, (std::vector<float>{8, 9}));
  EXPECT_TRUE(fails(checkpointer.restore({}, 2), Code::kNotFound, "no complete step 2"));
}

TEST_F(Client, BadTensorsAreRefusedByName) {
  std::vector<float> data{1};
  const Shape one{1};
  const Shape negative{-1};
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  const auto save = [&](const std::vector<NamedTensor>& tensors) {
    return checkpointer.save(1, tensors);
  };
  NamedTensor on_gpu = named("gpu", data, one);
  on_gpu.tensor.device.device_type = dlpack::DeviceType::kCuda;
  NamedTensor vector_type = named("lanes", data, one);
  vector_type.tensor.dtype.lanes = 3;

  EXPECT_TRUE(fails(save({on_gpu}), Code::kUnsupported, "'gpu'"));
  EXPECT_TRUE(fails(save({vector_type}), Code::kInvalidArgument, "'lanes'"));
  const NamedTensor no_rank{"no_rank", {.data = on_gpu.tensor.data, .dtype = on_gpu.tensor.dtype}};
  EXPECT_TRUE(fails(save({no_rank}), Code::kInvalidArgument, "'no_rank' has no valid shape"));
  const NamedTensor no_type{"no_type", {.data = on_gpu.tensor.data, .ndim = 0}};
  EXPECT_TRUE(fails(save({no_type}), Code::kInvalidArgument, "'no_type'"));
  EXPECT_TRUE(fails(save({named("minus", data, negative)}), Code::kInvalidArgument, "'minus'"));
  EXPECT_TRUE(fails(save({named("x", data, one), named("x", data, one)}), Code::kInvalidArgument,
                    "named 'x'"));
  EXPECT_TRUE(fails(save({named("\xff", data, one)}), Code::kInvalidArgument, "UTF-8"));
  EXPECT_TRUE(fails(checkpointer.save(-1, {}), Code::kInvalidArgument, "negative"));
  must(must(save({named("é", data, one)})).wait());
}

TEST_F(Client, StorageTakesEveryNthStepAndTheLast) {
  Checkpointer checkpointer =
      must(Checkpointer::open(node_.stack(), directory_, {.keep_every = 3, .storage_every = 4}));
  for (const int step : {1, 2, 3, 4, 5, 10, 11, 13, 14}) {
    must(checkpointer.save(step, {}));
  }
  must(checkpointer.close());
  EXPECT_EQ(stored(), "14 committed, 13 committed, 10 committed, 4 committed, 3 committed");
}

TEST_F(Client, StorageTakesAStepThatPassesAMultipleSinceTheRestore) {
  must(must(must(Checkpointer::open(node_.stack(), directory_)).save(7, {})).wait());
  Checkpointer resumed = must(Checkpointer::open(node_.stack(), directory_, {.storage_every = 10}));
  must(resumed.restore({}));
  must(resumed.save(14, {}));
  must(resumed.save(15, {}));
  must(resumed.close());
  EXPECT_EQ(stored(), "15 committed, 14 committed, 7 committed");
}

TEST_F(Client, ASkippedStepIsWarnedOfOnce) {
  std::vector<std::string> skips;
  const auto note = [&](const std::string& warning) {
    if (warning.starts_with("step")) {
      skips.push_back(warning);
    }
  };
  Checkpointer checkpointer =
      must(Checkpointer::open(node_.stack(), directory_, {.skip_when_behind = true, .warn = note}));
  node_.fault("hold create .distcp");  // With no tensors, nothing is written to it.
  must(checkpointer.save(1, {}));
  node_.await_fault();
  must(checkpointer.save(2, {}));
  EXPECT_TRUE(must(checkpointer.save(3, {})).skipped());
  node_.mend();
  must(checkpointer.close());
  ASSERT_EQ(skips.size(), 1);
  EXPECT_TRUE(skips[0].starts_with("step 3 was skipped")) << skips[0];
}

TEST_F(Client, ReservedMemoryServesTheFirstSaves) {
  std::vector<float> data(1 << 20);
  const Shape shape{1 << 20};
  const std::array tensors{named("w", data, shape)};
  (void)node_.pid();
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  must(checkpointer.reserve(tensors));
  ASSERT_TRUE(eventually([&] { return node_.metric("slots_made_total") == 2; }));
  must(checkpointer.save(1, tensors));
  must(checkpointer.save(2, tensors));
  EXPECT_EQ(node_.metric("slots_made_total"), 2);
}

TEST_F(Client, StridedTensorsLargerThanASliceAreWrittenThroughExactly) {
  const Node small("memory_budget = \"1 MiB\"");
  const Shape shape{3, 1100, 1000};
  const Shape strides{1, 3, 3300};
  std::vector<int32_t> data(element_count(shape));
  std::iota(data.begin(), data.end(), 0);
  Checkpointer checkpointer =
      must(Checkpointer::open(small.stack(), directory_, {.warn = [](const std::string&) {}}));
  must(checkpointer.save(1, std::array{named("a", data, shape, &strides)}));

  std::vector<int32_t> back(data.size());
  must(checkpointer.restore(std::array{named("a", back, shape, &strides)}));
  EXPECT_TRUE(back == data);
  EXPECT_EQ(small.metric("slots_made_total"), 0);
}

TEST_F(Client, ARewindLastsThoughNothingIsSavedAfterIt) {
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  for (const int step : {1, 2, 3}) {
    must(checkpointer.save(step, {}));
  }
  EXPECT_EQ(must(checkpointer.rewind({}, 2)).step, 2);
  must(checkpointer.close());
  EXPECT_EQ(must(must(Checkpointer::open(node_.stack(), directory_)).restore({}))->step, 2);
}

TEST_F(Client, TheDestructorWaitsForTheLastStep) {
  must(must(Checkpointer::open(node_.stack(), directory_, {.storage_every = 100})).save(7, {}));
  EXPECT_EQ(stored(), "7 committed");
}

TEST_F(Client, AFailureThatNoCallReturnedFailsTheProcess) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "TSan cannot follow a child that starts threads after a threaded parent's fork";
#endif
  node_.fault("fail create .distcp");
  const auto save_and_exit = [&](bool destroys, int status) {
    std::optional checkpointer = must(Checkpointer::open(node_.stack(), directory_));
    must(checkpointer->save(1, {}));
    if (destroys) {
      checkpointer.reset();
    }
    std::exit(status);
  };
  EXPECT_EXIT(save_and_exit(true, 0), ::testing::ExitedWithCode(1), "step-1 was not saved");
  EXPECT_EXIT(save_and_exit(false, 0), ::testing::ExitedWithCode(1), "step-1 was not saved");
  EXPECT_EXIT(save_and_exit(false, 3), ::testing::ExitedWithCode(3), "step-1 was not saved");
}

TEST_F(Client, StagerRefusesRequestsThatDoNotFitAndCarriesOn) {
  rpc::Channel channel(must(channel_options(node_.stack(), Daemon::kStager)));
  rpc::Request<schema::StagerSeal> seal;
  const auto send_seal = [&] { return channel.call<schema::StagerSeal>(seal, Deadline::never()); };
  EXPECT_TRUE(fails(send_seal(), Code::kUnavailable, "does not know"));

  rpc::Request<schema::StagerOpen> open;
  EXPECT_TRUE(fails(channel.call<schema::StagerOpen>(open, Deadline::never()), Code::kUnsupported,
                    "different releases"));
  open->setProtocol(kProtocolVersion);
  EXPECT_TRUE(
      fails(channel.call<schema::StagerOpen>(open, Deadline::never()), Code::kInvalidArgument));
  open->setAttempt(new_attempt());
  open->setWorldSize(1);
  open->setSlots(1);
  open->setCommitTimeoutSeconds(1);
  must(channel.call<schema::StagerOpen>(open, Deadline::never()));
  EXPECT_TRUE(fails(send_seal(), Code::kInvalidArgument, "needs a plan"));

  const Rank rank(node_, {directory_}, 1 << 20);
  write_plan(rank.plan(), seal->initPlan());
  seal->setSequence(1);
  seal->initTarget().setFolder();
  write_view({directory_}, seal->getTarget().initDirectory());
  EXPECT_TRUE(fails(send_seal(), Code::kNotFound, "had not acquired"));

  rpc::Request<schema::StagerAcquire> acquire;
  acquire->setSize(1);
  seal->setSlot(
      must(channel.call<schema::StagerAcquire>(acquire, Deadline::never()))->getSlot().getId());
  EXPECT_TRUE(fails(send_seal(), Code::kInvalidArgument, "does not fit"));
  seal->getPlan().setLayoutVersion(kLayoutVersion + 1);
  EXPECT_TRUE(fails(send_seal(), Code::kUnsupported, "version"));
  must(rank.commit(1, 1));
}

}  // namespace
}  // namespace stoker::checkpoint
