#include "stoker/checkpointer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "services/client/checkpoint/restore.h"
#include "services/client/checkpoint/save.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/client/checkpoint/storage_schedule.h"
#include "services/client/checkpoint/writer.h"
#include "services/client/job/progress.h"
#include "services/contracts/checkpoint/exit_status.h"
#include "services/object_store/storage.h"

namespace stoker::checkpoint {
namespace {

/// How much of a strided tensor is packed at a time, for a save that has no slot.
constexpr uint64_t kSliceSize = mebibytes(4).count;

/// The caller's tensors, as items for a plan and as requests for a restore. A save also takes the
/// tensors' addresses from the requests.
struct DescribedTensors {
  std::vector<Item> items;
  std::vector<ReadRequest> requests;  ///< With strides only where they are not dense.
};

Result<DescribedTensors> describe(std::span<const NamedTensor> tensors) {
  using enum dlpack::DeviceType;
  DescribedTensors described;
  for (const auto& [name, tensor] : tensors) {
    const dlpack::DeviceType device = tensor.device.device_type;
    if (device != kCpu && device != kCudaHost) {
      return fail(Code::kUnsupported, "'{}' is not in host memory; copy it there first", name);
    }
    const auto rank = static_cast<size_t>(tensor.ndim);
    if (rank > kMaxDimensions || (rank != 0 && tensor.shape == nullptr)) {
      return fail(Code::kInvalidArgument, "'{}' has no valid shape; give ndim and shape", name);
    }
    const Shape shape(tensor.shape, tensor.shape + rank);
    if (tensor.data == nullptr && element_count(shape) != 0) {
      return fail(Code::kInvalidArgument, "'{}' has no data", name);
    }
    described.items.push_back({.key = name,
                               .dtype = find_dtype(tensor.dtype),
                               .shape = shape,
                               .piece = Box::whole(shape)});
    auto* const data = static_cast<std::byte*>(tensor.data);
    described.requests.push_back({name, data == nullptr ? nullptr : data + tensor.byte_offset});
  }
  STOKER_TRY(validate(described.items));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Shape& shape = described.items[i].shape;
    if (const int64_t* given = tensors[i].tensor.strides) {
      if (Shape strides(given, given + shape.size()); strides != dense_strides(shape)) {
        described.requests[i].strides = std::move(strides);
      }
    }
  }
  return described;
}

Status check_match(const Contents& contents, const std::vector<Item>& wanted, const Path& path) {
  std::vector<std::string> mismatches;
  for (const Item& item : wanted) {
    const std::span<const Contents::Piece> pieces = contents.find(item.key, 0);
    const Item* saved = pieces.empty() ? nullptr : &contents.item(pieces.front());
    if (saved == nullptr || !saved->loads_as_tensor()) {
      mismatches.push_back(fmt::format("it has no tensor '{}'", item.key));
    } else if (saved->dtype != item.dtype || saved->shape != item.shape) {
      mismatches.push_back(fmt::format("'{}' was saved as {} {} and is wanted as {} {}", item.key,
                                       saved->dtype->name, to_string(saved->shape),
                                       item.dtype->name, to_string(item.shape)));
    }
  }
  if (!mismatches.empty()) {
    return fail(Code::kInvalidArgument, "{} does not match: {}", path, fmt::join(mismatches, "; "));
  }
  return {};
}

/// Reads a step into the tensors. If the copy in memory is damaged, it tries the one in storage.
Result<Source> read_step(const Step& step, const DescribedTensors& into,
                         const std::optional<Stack>& memory) {
  STOKER_ASSIGN(const auto snapshot, Snapshot::open(s3::process_storage(), step, memory));
  Status read = check_match(snapshot->contents(), into.items, step.path);
  if (read) {
    read = snapshot->read(into.requests, 0);
  }
  snapshot->close();
  if (!read && read.error().code == Code::kCorrupt && memory && step.in_memory &&
      step.status != StepStatus::kStaged) {
    return read_step(step, into, std::nullopt);
  }
  STOKER_TRY(read);
  return snapshot->source();
}

Status copy_and_seal(Save& save, const Plan& plan, const DescribedTensors& tensors) {
  std::vector<const std::byte*> sources;
  std::map<size_t, StridedSource> strided;
  for (size_t i = 0; i < tensors.requests.size(); ++i) {
    const ReadRequest& request = tensors.requests[i];
    sources.push_back(request.to);
    if (request.strides) {
      strided[i] = {plan.items()[i].shape, *request.strides, plan.items()[i].dtype->size};
    }
  }
  STOKER_TRY(save.copy(sources, 0, strided));
  return save.seal();
}

Status write_through(Save& save, const Plan& plan, const DescribedTensors& tensors) {
  std::vector<std::byte> packed;
  return save.write_through([&](size_t index, uint64_t offset) {
    const Item& item = plan.items()[index];
    const ReadRequest& request = tensors.requests[index];
    if (!request.strides) {
      return ByteView(request.to, item.tensor_bytes()).subspan(offset);
    }
    // Pack the next slice of a strided tensor. It runs along the outermost axis of which one
    // position fits in `kSliceSize`, and takes as many positions as fit.
    const int64_t element = item.dtype->size;
    const Shape dense = dense_strides(item.shape);
    Shape slice = item.shape;
    const std::byte* from = request.to;
    for (size_t axis = 0; axis < slice.size(); ++axis) {
      const auto step = static_cast<uint64_t>(dense[axis] * element);
      const auto position = static_cast<int64_t>(offset / step) % item.shape[axis];
      from += position * (*request.strides)[axis] * element;
      slice[axis] = std::clamp<int64_t>(kSliceSize / step, 1, item.shape[axis] - position);
      if (step <= kSliceSize) {
        break;
      }
    }
    packed.resize(element_count(slice) * element);
    gather(packed.data(), from, slice, *request.strides, item.dtype->size);
    return ByteView(packed);
  });
}

/// Closes a writer that its owner never closed. No caller is left to hear of a lost step, so the
/// exit status tells.
void close_unattended(Writer& writer, Ending ending) {
  if (const Status closed = writer.close(ending); !closed) {
    std::fputs(fmt::format("stoker: {}\n", closed.error().message).c_str(), stderr);
    fail_at_exit();
  }
}

}  // namespace

int64_t SaveHandle::step() const { return save_->step(); }

bool SaveHandle::skipped() const { return save_->state() == SaveState::kSkipped; }

Status SaveHandle::wait() const { return save_->wait(Deadline::never()); }

struct Checkpointer::State {
  Stack stack;
  Options options;
  std::shared_ptr<Writer> writer;
  StorageSchedule schedule;
  std::shared_ptr<const Plan> plan = {};

  ~State() {
    close_unattended(*writer, std::uncaught_exceptions() > 0 ? Ending::kAbrupt : Ending::kFinished);
  }

  Result<std::optional<Restored>> restore(std::span<const NamedTensor> tensors,
                                          const RestoreOptions& wanted) {
    STOKER_ASSIGN(const DescribedTensors described, describe(tensors));
    Source source = Source::kStorage;
    const auto fill = [&](const Step& step) -> Status {
      STOKER_ASSIGN(source, read_step(step, described, stack));
      return {};
    };
    STOKER_ASSIGN(RestoreOutcome outcome, restore_step(*writer, wanted, {.fill = fill}));
    schedule.resume_from(outcome.step);
    for (const std::string& warning : outcome.warnings) {
      warn(warning);
    }
    if (!outcome.step) {
      return std::nullopt;
    }
    return Restored{*outcome.step, source, std::move(outcome.passed_over)};
  }

  void warn(const std::string& warning) const {
    if (options.warn) {
      options.warn(warning);
    } else {
      std::fputs(fmt::format("stoker: warning: {}\n", warning).c_str(), stderr);
    }
  }

  void pass_on_warnings() const {
    for (const std::string& warning : writer->take_warnings()) {
      warn(warning);
    }
  }

  Status plan_for(std::vector<Item> items) {
    if (!plan || plan->items() != items) {
      STOKER_ASSIGN(plan, Plan::make(std::move(items)));
    }
    return {};
  }
};

Checkpointer::Checkpointer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&&) noexcept = default;
Checkpointer::~Checkpointer() = default;

Result<Checkpointer> Checkpointer::open(const Stack& stack, const Path& directory,
                                        Options options) {
  if (options.storage_every == 0) {
    return fail(Code::kInvalidArgument, "storage_every must be 1 or more");
  }
  const StorageSchedule schedule(options.storage_every, options.keep_every);
  STOKER_ASSIGN(auto writer, Writer::create(stack, {.directory = directory,
                                                    .keep = options.keep,
                                                    .keep_every = options.keep_every,
                                                    .skip_when_behind = options.skip_when_behind,
                                                    .slots = schedule.slots()}));
  if (options.overwrite) {
    writer->allow_overwrite();
  }
  // `exit` does not unwind the stack, so the checkpointer's destructor may never run.
  run_at_exit([unclosed = std::weak_ptr(writer)] {
    if (const std::shared_ptr<Writer> left = unclosed.lock()) {
      close_unattended(*left, Ending::kAbrupt);
    }
  });
  return Checkpointer(
      std::make_unique<State>(stack, std::move(options), std::move(writer), schedule));
}

Status Checkpointer::reserve(std::span<const NamedTensor> tensors) {
  STOKER_ASSIGN(DescribedTensors described, describe(tensors));
  STOKER_TRY(state_->plan_for(std::move(described.items)));
  state_->writer->reserve(*state_->plan, {});
  state_->pass_on_warnings();
  return {};
}

Result<SaveHandle> Checkpointer::save(int64_t step, std::span<const NamedTensor> tensors) {
  const job::InPhase saving(job::Phase::kSaving);
  STOKER_ASSIGN(DescribedTensors described, describe(tensors));
  STOKER_TRY(state_->plan_for(std::move(described.items)));
  const Plan& plan = *state_->plan;
  const bool durable = state_->schedule.advance_to(static_cast<uint64_t>(step));
  STOKER_ASSIGN(std::shared_ptr<Save> save,
                state_->writer->begin({.step = step, .plan = state_->plan, .durable = durable}));
  if (save->state() == SaveState::kFilling) {
    STOKER_TRY((save->slot() ? copy_and_seal : write_through)(*save, plan, described));
  }
  state_->pass_on_warnings();
  STOKER_TRY(state_->writer->check());
  return SaveHandle(std::move(save));
}

Result<std::optional<Restored>> Checkpointer::restore(std::span<const NamedTensor> tensors,
                                                      std::optional<int64_t> step) {
  return state_->restore(tensors, {.step = step});
}

Result<Restored> Checkpointer::rewind(std::span<const NamedTensor> tensors, int64_t step) {
  STOKER_ASSIGN(std::optional<Restored> restored,
                state_->restore(tensors, {.step = step, .rewind = true}));
  return *std::move(restored);
}

Status Checkpointer::close() {
  Status closed = state_->writer->close(Ending::kFinished);
  state_->pass_on_warnings();
  return closed;
}

}  // namespace stoker::checkpoint
