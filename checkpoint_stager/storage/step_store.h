#pragma once

#include <memory>
#include <variant>

#include "checkpoint_stager/save/image.h"
#include "checkpoint_stager/save/part_stream.h"
#include "checkpoint_stager/storage/step_describer.h"
#include "checkpoint_stager/work_queues.h"
#include "services/contracts/checkpoint/directory_view.h"
#include "services/contracts/checkpoint/steps.h"

namespace stoker::checkpoint {

/// Which stager writes a part or a commit. Several may do so at once, so each kind uses draft names
/// of its own.
enum class Author : uint8_t {
  kOwnStager,  ///< It runs on the rank's own node.
  kPeer,       ///< It holds a replica of a lost node's part.
  kSuccessor,  ///< It finishes the commit of a job that has gone.
};

/// One rank's part of one save, and who is writing it.
struct PartName {
  SaveInfo save;
  uint32_t rank = 0;
  Author author = Author::kOwnStager;
};

/// Where a part's bytes come from: a slot, or the trainer itself.
using PartSource = std::variant<std::shared_ptr<const Image>, std::shared_ptr<PartStream>>;

/// A failure to make a step visible.
struct PublishError {
  Error error;
  /// If this is false, storage failed at a point where readers may see the step.
  bool changed_nothing = false;
};

/// One directory as one job sees it, and all that differs between a file system and an object
/// store. It holds no policy: `Claim` says whether a job may change the directory, and
/// `step_policy.h` what to remove. Thread-safe. Unless said otherwise, its methods block.
///
/// A `folder` is a step's within the directory, or the directory itself if that is one checkpoint.
class StepStore {
 public:
  /// Touches no storage. `local_files` must outlive it.
  static std::shared_ptr<StepStore> open(FileSystem& local_files, const DirectoryView& view);
  virtual ~StepStore() = default;

  [[nodiscard]] const Path& path() const { return queue_.directory; }
  /// The directory's identity, as `DirectoryView` defines it.
  [[nodiscard]] const std::string& identity() const { return queue_.identity; }
  /// The work queue in which changes to this directory run.
  [[nodiscard]] const QueueName& queue() const { return queue_; }
  [[nodiscard]] Path control_folder() const;

  // These four do not block.
  [[nodiscard]] virtual DirectoryView view() const = 0;
  /// Updates the store with the job's present modes or credentials. Returns true if there are new
  /// credentials to try.
  virtual bool refresh(const DirectoryView& view) = 0;
  /// Whether the store can be out of reach for one node and not for another, as an object store
  /// can. A missing part may then still come after a long delay.
  [[nodiscard]] virtual bool has_outages() const = 0;
  /// Returns the directory as a file system, which takes the job's own paths. Use it for listing
  /// and reading, and for small files that are replaced whole.
  virtual FileSystem& files() = 0;

  /// Whether the directory has been deleted. It is false if finding out would cost a request.
  [[nodiscard]] virtual bool is_deleted() const = 0;
  /// Returns the directory's id, after making one if it has none. Every rank gets the same.
  virtual Result<std::string> establish_id(const std::string& attempt) = 0;
  /// Tests cheaply whether writes could succeed now.
  virtual Status probe() = 0;

  /// Stores one rank's data durably, and then its index, whose name says that the part is whole.
  virtual Status write_part(const Path& folder, const PartName& part, const PartSource& source) = 0;
  /// Stores a part's index, as `write_part` does last. An index that is there already stays, since
  /// two stagers that write the same part may lay it out in different ways.
  virtual Status write_index(const Path& folder, const PartName& part, std::string_view index) = 0;
  /// Durably stores a data file of a split part, under a name that nobody else uses. The runs are
  /// of a slot, and aligned as `Split::Written` says.
  virtual Status write_runs(const Path& path, const PartName& part,
                            std::span<const ByteView> runs) = 0;
  /// Makes `to` a data file of a split part, with the bytes of `from`, without sending them. Fails
  /// if the store cannot do that. A failure may leave something at `to`.
  virtual Status share_file(const Path& from, const Path& to, const PartName& part) = 0;
  /// Puts the file `name` of the folder `from` in the folder `to` as well, on behalf of the part
  /// `by`. A file that is there already is left alone.
  virtual Status copy_file(const Path& from, const Path& to, const std::string& name,
                           const PartName& by) = 0;
  /// Removes what there is of a part of a save that can never commit.
  virtual void discard_part(const Path& folder, const PartName& part);
  /// Stores the piece map, `.metadata` and last the manifest, which is the commit. It is durable on
  /// success.
  virtual std::optional<PublishError> publish(const Path& folder, const PartName& by,
                                              const StepDescription& step) = 0;
  /// Makes durable a commit that another stager published, which may have died just after.
  virtual Status sync_commit(const Path& folder) = 0;

  /// Durably removes a committed step from listings, unless it has been saved again since it was
  /// listed. It leaves files that are not the step's. If the step is a link, only the link goes.
  virtual Status remove_step(const Step& step);
  /// Deletes the files that `remove_step` only moved aside, which may be slow.
  virtual Status empty_trash() = 0;

 protected:
  explicit StepStore(const DirectoryView& view) : queue_{view.path, view.identity} {}

  /// Moves aside, in one atomic step, a folder that holds nothing but one checkpoint. Returns false
  /// if the store cannot do that.
  virtual bool move_to_trash(const Path& folder) = 0;

 private:
  const QueueName queue_;
};

}  // namespace stoker::checkpoint
