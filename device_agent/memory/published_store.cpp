#include "device_agent/memory/published_store.h"

#include <fcntl.h>

#include "common/digest.h"
#include "common/text.h"

namespace stoker::agent {

Result<PublishedStore::Entry> PublishedStore::stage(ManagedDevice& device, std::string_view name,
                                                    Layout layout) {
  if (name.empty() || name.size() > kMaxNameLength || printable(name) != name) {
    return fail(Code::kInvalidArgument,
                "a published name must have 1 to {} bytes, and no control character",
                kMaxNameLength);
  }
  if (entries_.size() >= kMaxEntries && !find(device, name)) {
    return fail(Code::kOverloaded, "cannot publish \"{}\": the limit is {} names; unpublish some",
                name, kMaxEntries);
  }
  const std::shared_ptr<Budget>& budget = budget_of(device);
  const Bytes size = device.round_up({layout.bytes});
  if (size > budget->available()) {
    return fail(Code::kOutOfMemory,
                "cannot publish \"{}\": it needs {}, and {} of the {} allowed on {} is free; "
                "unpublish something, or raise agent.published_limit",
                name, size, budget->available(), budget->limit, device.name());
  }
  auto memory = device.reserve(size);
  if (!memory) {
    return within(fmt::format("cannot publish \"{}\"", name), memory.error());
  }
  (*memory)->as_published = Charge(budget, size);
  return Entry{&device, std::string(name), std::move(layout), *std::move(memory)};
}

Result<PublishedStore::Entry> PublishedStore::stage_weights(ManagedDevice& device,
                                                            std::string_view digest,
                                                            Layout layout) {
  if (!Digest::from_hex(digest)) {
    return fail(Code::kInvalidArgument, "weights are named by their digest");
  }
  STOKER_ASSIGN(auto memory, device.reserve(device.round_up({layout.bytes})));
  return Entry{&device, std::string(digest), std::move(layout), std::move(memory), true};
}

Status PublishedStore::commit(Entry entry) {
  if (entry.device->info().memory_kind == STOKER_MEMORY_HOST &&
      ::fcntl(entry.memory->descriptor.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE) != 0) {
    return fail_errno("cannot make \"{}\" read-only", entry.name);
  }
  if (entry.is_weights) {
    entry.device->weights().add(std::move(entry.name), std::move(entry.memory));
    return {};
  }
  const Key key(entry.device->name(), entry.name);
  entries_.insert_or_assign(key, std::move(entry));
  return {};
}

Result<const PublishedStore::Entry*> PublishedStore::find(const ManagedDevice& device,
                                                          std::string_view name) const {
  const auto found = entries_.find(Key(device.name(), name));
  if (found == entries_.end()) {
    return fail(Code::kNotFound,
                "nothing is published as \"{}\" on {}; `stoker devices` lists what is",
                printable(name.substr(0, kMaxNameLength)), device.name());
  }
  return &found->second;
}

Status PublishedStore::remove(const ManagedDevice& device, std::string_view name) {
  STOKER_TRY(find(device, name));
  entries_.erase(Key(device.name(), name));
  return {};
}

const std::shared_ptr<Budget>& PublishedStore::budget_of(const ManagedDevice& device) {
  std::shared_ptr<Budget>& budget = budgets_[&device];
  if (!budget) {
    budget = std::make_shared<Budget>();
  }
  budget->limit = settings_.published_limit.count != 0 ? settings_.published_limit
                                                       : Bytes{device.budget().limit.count / 2};
  return budget;
}

}  // namespace stoker::agent
