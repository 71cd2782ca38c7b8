#include "checkpoint_stager/storage/held_lease.h"

#include "common/random.h"
#include "services/contracts/checkpoint/control_files.h"

namespace stoker::checkpoint {

// Some object stores allow only one write a second to an object. So a renewal never comes sooner
// than an eighth of the term, and a new purpose, which cannot wait, gets a new file name.
Status HeldLease::update(const std::function<Purpose()>& wanted) {
  const std::scoped_lock lock(mutex_);
  const Purpose purpose = wanted();
  Path former;
  if (purpose_.exchange(purpose) != purpose) {
    const std::string name = fmt::format("{}-{}{}", attempt_, random_hex(4), kLeaseSuffix);
    former = std::exchange(path_, purpose == Purpose::kNone ? "" : store_.control_folder() / name);
    written_.reset();
  }
  Status stored;
  if (purpose != Purpose::kNone && (!written_ || SystemClock().now() - *written_ > term_ / 8)) {
    const Lease lease = Lease::of_this_process(term_, purpose == Purpose::kFinishing);
    stored = store_.files().replace(path_, bytes_of(lease.encode()), Durability::kUnsynced);
    written_ = stored ? std::optional(SystemClock().now()) : std::nullopt;
  }
  if (!former.empty()) {
    (void)store_.files().remove(former);  // If it stays, it lapses.
  }
  return stored;
}

}  // namespace stoker::checkpoint
