#include "stoker/checkpointer.h"

#include <fmt/format.h>

#include <cstdio>

#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/file_names.h"
#include "services/client/checkpoint/save.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/client/checkpoint/storage_schedule.h"
#include "services/client/checkpoint/writer.h"
#include "services/object_store/storage.h"

namespace stoker::checkpoint {
namespace {

constexpr int kMostListings = 50;

/// Tensors as a plan and a restore want them.
struct Described {
  std::vector<Item> items;
  std::vector<ReadRequest> places;  ///< With strides only where they are not dense.
};

Result<Described> describe(std::span<const NamedTensor> tensors) {
  using enum dlpack::DeviceType;
  Described described;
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
    described.places.push_back({name, data == nullptr ? nullptr : data + tensor.byte_offset});
  }
  STOKER_TRY(validate(described.items));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Shape& shape = described.items[i].shape;
    if (const int64_t* given = tensors[i].tensor.strides) {
      if (Shape strides(given, given + shape.size()); strides != dense_strides(shape)) {
        described.places[i].strides = std::move(strides);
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
    if (saved == nullptr || !saved->is_tensor()) {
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

Result<Source> read_step(const Step& step, const Described& into,
                         const std::optional<Stack>& memory) {
  STOKER_ASSIGN(const auto snapshot, Snapshot::open(s3::process_storage(), step, memory));
  Status read = check_match(snapshot->contents(), into.items, step.path);
  if (read) {
    read = snapshot->read(into.places, 0);
  }
  snapshot->close();
  if (!read && read.error().code == Code::kCorrupt && memory && step.in_memory &&
      step.status == StepStatus::kCommitted) {
    return read_step(step, into, std::nullopt);
  }
  STOKER_TRY(read);
  return snapshot->source();
}

Result<std::optional<Restored>> restore_newest(const Stack& stack, const Path& directory,
                                               const Described& described,
                                               std::optional<int64_t> step) {
  STOKER_ASSIGN(const std::vector<Step> steps, list_steps(stack, s3::process_storage(), directory));
  std::optional<Restored> restored;
  std::vector<Error> passed_over;
  for (const Step& found : steps) {
    if (found.status == StepStatus::kIncomplete || (step && found.save.step != *step)) {
      continue;
    }
    const Result<Source> source = read_step(found, described, stack);
    if (source) {
      restored = {found.save.step, *source, std::exchange(passed_over, {})};
      break;
    }
    if (step || source.error().code != Code::kCorrupt) {
      return source.error();
    }
    passed_over.push_back(source.error());
  }
  if (!passed_over.empty()) {
    return fail(Code::kCorrupt, "none of the {} checkpoints in {} is intact; of the newest: {}",
                passed_over.size(), directory, passed_over.front().message);
  }
  if (step && !restored) {
    return fail(Code::kNotFound, "{} holds no step {}", directory, *step);
  }
  return restored;
}

}  // namespace

int64_t SaveHandle::step() const { return save_->step(); }

bool SaveHandle::skipped() const { return save_->state() == SaveState::kSkipped; }

Status SaveHandle::wait() const { return save_->wait(Deadline::never()); }

struct Checkpointer::State {
  Stack stack;
  Path directory;
  Options options;
  std::shared_ptr<Writer> writer;
  StorageSchedule schedule;
  std::shared_ptr<const Plan> plan = {};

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
  STOKER_ASSIGN(Path resolved, canonical_path(directory));
  const StorageSchedule schedule(options.storage_every, options.keep_every);
  STOKER_ASSIGN(auto writer, Writer::create(stack, {.directory = resolved,
                                                    .keep = options.keep,
                                                    .keep_every = options.keep_every,
                                                    .skip_when_behind = options.skip_when_behind,
                                                    .slots = schedule.slots()}));
  if (options.overwrite) {
    writer->allow_overwrite();
  }
  return Checkpointer(std::make_unique<State>(stack, std::move(resolved), std::move(options),
                                              std::move(writer), schedule));
}

Status Checkpointer::reserve(std::span<const NamedTensor> tensors) {
  STOKER_ASSIGN(Described described, describe(tensors));
  STOKER_TRY(state_->plan_for(std::move(described.items)));
  state_->writer->reserve(*state_->plan, {});
  return {};
}

Result<SaveHandle> Checkpointer::save(int64_t step, std::span<const NamedTensor> tensors) {
  STOKER_ASSIGN(Described described, describe(tensors));
  STOKER_TRY(state_->plan_for(std::move(described.items)));
  const Plan& plan = *state_->plan;
  const bool durable = state_->schedule.advance_to(static_cast<uint64_t>(step));
  STOKER_ASSIGN(std::shared_ptr<Save> save,
                state_->writer->begin({.step = step, .plan = state_->plan, .durable = durable}));
  if (const std::shared_ptr<const Slot> slot = save->slot()) {
    std::vector<const std::byte*> dense(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Item& item = plan.items()[i];
      if (const ReadRequest& place = described.places[i]; place.strides) {
        gather(slot->memory.data() + plan.tensors()[i].offset, place.to, item.shape, *place.strides,
               item.dtype->size);
      } else {
        dense[i] = place.to;
      }
    }
    STOKER_TRY(save->copy(dense, 0));
    STOKER_TRY(save->seal());
  }
  state_->pass_on_warnings();
  STOKER_TRY(state_->writer->check());
  return SaveHandle(std::move(save));
}

Result<std::optional<Restored>> Checkpointer::restore(std::span<const NamedTensor> tensors,
                                                      std::optional<int64_t> step) {
  STOKER_ASSIGN(const Described described, describe(tensors));
  STOKER_TRY(state_->writer->resubmit());
  STOKER_TRY(settle(state_->stack, state_->directory));
  Result<std::optional<Restored>> restored =
      restore_newest(state_->stack, state_->directory, described, step);
  // A job that is saving may prune a step between its listing and its opening.
  for (int tries = 1;
       tries < kMostListings && !step && !restored && restored.error().code == Code::kNotFound;
       ++tries) {
    restored = restore_newest(state_->stack, state_->directory, described, step);
  }
  STOKER_TRY(restored);
  state_->writer->note_restore();
  state_->schedule.resume_from(std::nullopt);
  if (const std::optional<Restored>& found = *restored) {
    state_->schedule.resume_from(static_cast<uint64_t>(found->step));
    for (const Error& damage : found->passed_over) {
      state_->warn(fmt::format("restored step {}, since a newer one is damaged: {}", found->step,
                               damage.message));
    }
  }
  return restored;
}

Status Checkpointer::close() {
  Status closed = state_->writer->close(false);
  state_->pass_on_warnings();
  return closed;
}

}  // namespace stoker::checkpoint
