#include "checkpoint_stager/handover/descriptor_store.h"

#include <systemd/sd-daemon.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "checkpoint_stager/save/save_messages.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

// The names under which systemd keeps the descriptors. A record's name includes the version of its
// format, so a stager drops records that it could not read.
std::string slot_name(uint64_t slot) { return fmt::format("slot-{}", slot); }
std::string record_name(uint64_t slot) { return fmt::format("save2-{}", slot); }
std::string directory_name(const std::string& identity) { return "directory-" + identity; }

void withdraw(const std::string& name) {
  ::sd_notify(0, fmt::format("FDSTOREREMOVE=1\nFDNAME={}", name).c_str());
}

Status deposit(const std::string& name, int descriptor) {
  const std::string message = fmt::format("FDSTORE=1\nFDPOLL=0\nFDNAME={}", name);
  const int sent = ::sd_pid_notify_with_fds(0, 0, message.c_str(), &descriptor, 1);
  return sent < 0 ? system_error(-sent, "cannot reach systemd") : Status();
}

std::map<std::string, Fd> inherited() {
  std::map<std::string, Fd> descriptors;
  char** names = nullptr;
  const int count = ::sd_listen_fds_with_names(1, &names);
  for (int i = 0; i < count; ++i) {
    descriptors[names[i]] = Fd(SD_LISTEN_FDS_START + i);
    std::free(names[i]);
  }
  std::free(static_cast<void*>(names));
  return descriptors;
}

Result<rpc::Incoming<schema::StagerSnapshot>> read_record(Fd descriptor) {
  STOKER_ASSIGN(SharedMemory mapped,
                SharedMemory::map(std::move(descriptor), SharedMemory::Access::kRead));
  const auto memory = std::make_shared<SharedMemory>(std::move(mapped));
  return rpc::Incoming<schema::StagerSnapshot>::from(
      {memory,
       {reinterpret_cast<const capnp::word*>(memory->data()),
        memory->size().count / sizeof(capnp::word)},
       {}});
}

Status deposit_record(uint64_t slot, rpc::Outgoing<schema::StagerSnapshot>& snapshot) {
  STOKER_ASSIGN(const rpc::Payload packed, snapshot.pack());
  const auto bytes = packed.words.asBytes();
  STOKER_ASSIGN(const SharedMemory memory, SharedMemory::create("stoker-save", {bytes.size()}));
  std::memcpy(memory.data(), bytes.begin(), bytes.size());
  withdraw(record_name(slot));
  return deposit(record_name(slot), memory.descriptor());
}

}  // namespace

std::vector<DescriptorStore::Kept> DescriptorStore::open() {
  is_open_ = environment_variable("NOTIFY_SOCKET").has_value();
  std::map<std::string, Fd> descriptors = inherited();
  std::map<std::string, std::shared_ptr<const Fd>> directories;
  std::set<std::string> in_use;
  std::vector<Kept> kept;
  for (auto& [name, descriptor] : descriptors) {
    const uint64_t slot = std::strtoull(name.substr(name.find('-') + 1).c_str(), nullptr, 10);
    const auto memory = descriptors.find(slot_name(slot));
    auto snapshot = name == record_name(slot) && memory != descriptors.end()
                        ? read_record(std::move(descriptor))
                        : Error();
    if (!snapshot) {
      continue;
    }
    const std::string identity = (*snapshot)->getSave().getTarget().getDirectory().getKey();
    if (const auto found = descriptors.find(directory_name(identity)); found != descriptors.end()) {
      directories.try_emplace(identity, std::make_shared<Fd>(std::move(found->second)));
    }
    kept.push_back({slot, std::move(memory->second), *std::move(snapshot), directories[identity]});
    slots_[slot] = identity;
    in_use.insert({name, slot_name(slot), directory_name(identity)});
  }
  for (const std::string& name : descriptors | std::views::keys) {
    if (!in_use.contains(name)) {
      withdraw(name);
    }
  }
  std::ranges::sort(kept, {}, [](const Kept& one) { return one.snapshot->getSave().getSavedAt(); });
  return kept;
}

void DescriptorStore::keep(const StagedSave& save, const WriterOptions& writer, pid_t trainer,
                           bool is_due) {
  if (!is_open_) {
    return;
  }
  const Slot& slot = save.image()->slot();
  const Checksums& checksums = save.image()->checksums();
  const DirectoryView directory = save.destination.store().view();
  rpc::Outgoing<schema::StagerSnapshot> snapshot;
  write_snapshot(save, writer, snapshot.get());
  auto seal = snapshot->getSave();
  // `write_snapshot` leaves out the credentials, which the next stager on this host will need.
  write_view(directory, seal.getTarget().initDirectory());
  seal.setChecksums(kj::arrayPtr(checksums.data(), checksums.size()));
  seal.setDurable(is_due);
  seal.setStamp(slot.stamp());
  snapshot->setPid(trainer);

  const bool is_new_slot = !slots_.contains(slot.id);
  const bool is_new_directory = directory.descriptor && !has_directory(directory.identity);
  release_directory(std::exchange(slots_[slot.id], directory.identity));
  const Status kept = [&]() -> Status {
    if (is_new_directory) {
      STOKER_TRY(deposit(directory_name(directory.identity), directory.descriptor->get()));
    }
    STOKER_TRY(deposit_record(slot.id, snapshot));
    return is_new_slot ? deposit(slot_name(slot.id), slot.memory.descriptor()) : Status();
  }();
  if (!kept) {
    log::warning("step {} would not outlive this stager: {}", save.info.step, kept.error().message);
    forget(slot.id);
  }
}

void DescriptorStore::forget(uint64_t slot) {
  if (const auto kept = slots_.extract(slot)) {
    withdraw(record_name(slot));
    withdraw(slot_name(slot));
    release_directory(kept.mapped());
  }
}

bool DescriptorStore::has_directory(const std::string& identity) const {
  return std::ranges::count(slots_ | std::views::values, identity) != 0;
}

void DescriptorStore::release_directory(const std::string& identity) {
  if (!identity.empty() && !has_directory(identity)) {
    withdraw(directory_name(identity));
  }
}

}  // namespace stoker::checkpoint
