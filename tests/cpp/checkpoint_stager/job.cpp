#include "tests/cpp/checkpoint_stager/job.h"

#include <fnmatch.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "common/process/subprocess.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/stack/private_daemon.h"

namespace stoker::checkpoint {

Node::Node(const std::string& stager_config)
    : daemons_("[stager]\n" + stager_config), stack_(daemons_.stack()) {
  stack_.programs = program_directory() / "faulty";
}

Node::~Node() { mend(); }

void Node::fault(std::string_view rule) const {
  must(local_file_system().replace(stack_.home / "fault", bytes_of(rule), Durability::kUnsynced));
  std::filesystem::remove(stack_.home / "held");
}

bool Node::met_fault() const { return std::filesystem::exists(stack_.home / "held"); }

void Node::await_fault() const {
  if (!eventually([&] { return met_fault(); })) {
    throw std::runtime_error("the stager never met the fault");
  }
}

void Node::watch_reads() const { std::ofstream(stack_.home / "reads").flush(); }

int Node::count_reads(const std::string& pattern) const {
  std::ifstream reads(stack_.home / "reads");
  int count = 0;
  for (std::string line; std::getline(reads, line);) {
    count += static_cast<int>(::fnmatch(pattern.c_str(), line.c_str(), 0) == 0);
  }
  return count;
}

pid_t Node::pid() const {
  must(start_private_daemon(daemons_.home(), Daemon::kStager, stack_.programs, Placement::kAnywhere,
                            Deadline::never()));
  return daemons_.pid(Daemon::kStager);
}

void Node::kill_with(Rank& rank) const {
  ::kill(pid(), SIGSTOP);
  rank.die();
  kill();
}

double Node::metric(std::string_view name) const {
  return daemons_.metric(Daemon::kStager, fmt::format("stoker_stager_{}", name));
}

double Node::slot_bytes() const {
  return metric(R"(slot_bytes{locked="true"})") + metric(R"(slot_bytes{locked="false"})");
}

Rank::Rank(const Node& node, const WriterOptions& options, int64_t elements, OtherTensors others)
    : writer_(must(Writer::create(node.stack(), options))) {
  const auto sharded = [&](const std::string& key, int64_t whole) -> Item {
    const int64_t share = whole / options.world_size;
    return {.key = key,
            .dtype = find_dtype("float32"),
            .shape = {whole},
            .piece = {{share * options.rank}, {share}}};
  };
  std::vector<Item> items = {sharded("w", elements)};
  for (const auto& [key, share] :
       {std::pair("frozen", others.frozen), {"trained", others.trained}}) {
    if (share != 0) {
      items.push_back(sharded(key, share * options.world_size));
    }
  }
  plan_ = must(Plan::make(std::move(items)));
}

Result<std::shared_ptr<Save>> Rank::fill(int64_t step, float value, bool durable,
                                         const Path& path) const {
  const Target target = path.empty() ? Target(StepTarget{}) : FolderTarget{path};
  STOKER_ASSIGN(
      auto save,
      writer_->begin({.step = step, .plan = plan_, .durable = durable, .target = target}));
  if (save->slot()) {
    std::vector<std::vector<float>> data;
    std::vector<const std::byte*> sources;
    for (const Item& item : plan_->items()) {
      data.emplace_back(element_count(item.piece.sizes),
                        item.key == "frozen" ? OtherTensors::kFrozen : value);
      sources.push_back(std::as_bytes(std::span(data.back())).data());
    }
    STOKER_TRY(save->copy(sources, 0));
  }
  return save;
}

Result<std::shared_ptr<Save>> Rank::try_save(int64_t step, float value, bool durable) const {
  STOKER_ASSIGN(auto save, fill(step, value, durable));
  if (save->slot()) {
    STOKER_TRY(save->seal());
  } else if (save->state() == SaveState::kFilling) {
    const std::vector<float> some(std::min<size_t>(plan_->tensors()[0].size / sizeof(float), 1000),
                                  value);
    STOKER_TRY(save->write_through([&](size_t, uint64_t offset) {
      const ByteView bytes = std::as_bytes(std::span(some));
      return bytes.first(std::min(bytes.size(), plan_->tensors()[0].size - offset));
    }));
  }
  return save;
}

std::shared_ptr<Save> Rank::save(int64_t step, float value, bool durable) const {
  return must(try_save(step, value, durable));
}

Status Rank::commit(int64_t step, float value) const {
  STOKER_ASSIGN(const auto save, try_save(step, value));
  return wait(save);
}

Result<RestoreOutcome> Rank::restore() const {
  return restore_step(*writer_, {}, {.fill = [](const Step&) { return Status(); }});
}

Status wait(const std::shared_ptr<Save>& save) { return save->wait(Deadline::after(60s)); }

Result<std::optional<Restored>> Job::restore(std::vector<float>& into,
                                             std::optional<int64_t> step) {
  const auto size = static_cast<int64_t>(into.size());
  const NamedTensor tensor{
      "w",
      {.data = into.data(), .ndim = 1, .dtype = dlpack::data_type_of<float>(), .shape = &size}};
  warnings_.clear();
  const Options options{.warn = [this](const std::string& text) { warnings_.push_back(text); }};
  return must(Checkpointer::open(node_.stack(), directory_, options)).restore({&tensor, 1}, step);
}

Loaded Job::load(std::optional<int64_t> step, int64_t elements) {
  std::vector<float> data(elements, -1);
  const std::optional<Restored> restored = must(restore(data, step));
  if (!restored) {
    return {};
  }
  EXPECT_EQ(std::ranges::count(data, data[0]), elements) << "the step mixes two saves";
  EXPECT_TRUE(restored->passed_over.empty()) << restored->passed_over[0].message;
  from_memory_ = restored->source == Source::kMemory;
  return {restored->step, data[0]};
}

std::string Job::stored() const {
  std::string text;
  for (const Step& step : stored_steps(directory_)) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", step.save.step, status_name(step));
  }
  return text;
}

std::vector<std::string> Job::files_of(int64_t step) const {
  return must(local_file_system().list(directory_ / step_directory_name(step)));
}

Path Job::data_file(int64_t step) const {
  const Path path = directory_ / step_directory_name(step);
  return path / part_file_name(must(read_manifest(local_file_system(), path)).save, 0, kDataSuffix);
}

std::vector<Step> stored_steps(const Path& directory) {
  return must(list_directory(local_file_system(), directory, StepNames::kOwn)).steps;
}

void flip_byte(const Path& path, uint64_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ 1));
}

}  // namespace stoker::checkpoint
