#pragma once

#include "checkpoint_stager/storage/job_accounts.h"
#include "checkpoint_stager/storage/step_store.h"

namespace stoker::checkpoint {

/// Steps under a prefix of an object store. An object appears whole and durable, so there are no
/// drafts, renames or syncs.
class S3Store final : public StepStore {
 public:
  /// With no account in the view, as on a peer, it uses this process's own.
  explicit S3Store(const DirectoryView& view);

  [[nodiscard]] DirectoryView view() const override;
  bool refresh(const DirectoryView& view) override { return objects_.offer(view.account); }
  [[nodiscard]] bool has_outages() const override { return true; }
  FileSystem& files() override { return objects_; }

  [[nodiscard]] bool is_deleted() const override { return false; }
  Result<std::string> establish_id(const std::string& attempt) override;
  Status probe() override;
  Status write_part(const Path& folder, const PartName& part, const PartSource& source) override;
  Status write_index(const Path& folder, const PartName& part, std::string_view index) override;
  Status write_runs(const Path& path, const PartName& part,
                    std::span<const ByteView> runs) override;
  Status share_file(const Path& from, const Path& to, const PartName& part) override;
  Status copy_file(const Path& from, const Path& to, const std::string& name,
                   const PartName& by) override;
  std::optional<PublishError> publish(const Path& folder, const PartName& by,
                                      const StepDescription& step) override;
  Status sync_commit(const Path& /*folder*/) override { return {}; }
  Status empty_trash() override { return {}; }

 private:
  bool move_to_trash(const Path& /*folder*/) override { return false; }
  Status put(const Path& url, std::string_view contents);

  JobAccounts objects_;
};

}  // namespace stoker::checkpoint
