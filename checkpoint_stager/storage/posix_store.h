#pragma once

#include "checkpoint_stager/storage/job_directory.h"
#include "checkpoint_stager/storage/step_store.h"

namespace stoker::checkpoint {

/// Steps in a directory of a file system. Each file is written and synced under a draft name, and
/// then renamed. Nothing is ever written or removed through a symbolic link.
class PosixStore final : public StepStore {
 public:
  PosixStore(FileSystem& files, const DirectoryView& view) : StepStore(view), files_(files, view) {}

  [[nodiscard]] DirectoryView view() const override { return files_.view(); }
  bool refresh(const DirectoryView& view) override;
  [[nodiscard]] bool has_outages() const override { return false; }
  FileSystem& files() override { return files_; }

  [[nodiscard]] bool is_deleted() const override { return files_.is_deleted(); }
  Result<std::string> establish_id(const std::string& attempt) override;
  /// Always succeeds, since only the write itself can tell whether there is room for it.
  Status probe() override { return {}; }
  Status write_part(const Path& folder, const PartName& part, const PartSource& source) override;
  Status write_index(const Path& folder, const PartName& part, std::string_view index) override;
  Status write_runs(const Path& path, const PartName& part,
                    std::span<const ByteView> runs) override;
  Status share_file(const Path& from, const Path& to, const PartName& part) override;
  Status copy_file(const Path& from, const Path& to, const std::string& name,
                   const PartName& by) override;
  void discard_part(const Path& folder, const PartName& part) override;
  std::optional<PublishError> publish(const Path& folder, const PartName& by,
                                      const StepDescription& step) override;
  Status sync_commit(const Path& folder) override;
  Status remove_step(const Step& step) override;
  Status empty_trash() override;

  /// Durably replaces one file of the directory, so that a reader sees the old one or the new,
  /// which takes the old one's permissions.
  Status write_file(const Path& path, const SaveInfo& save, const PartSource& source);

 private:
  bool move_to_trash(const Path& folder) override;
  Result<std::string> create_id();
  Status make_step_folder(const Path& folder, int64_t step);
  /// Makes the step's folder if need be, and creates one of the part's data files there.
  Result<std::unique_ptr<File>> create_data_file(const Path& path, const PartName& part);
  Status write_index_draft(const Path& folder, const PartName& part, std::string_view index);
  Status publish_index(const Path& folder, const PartName& part);
  Status write_part_files(const Path& folder, const PartName& part, const PartSource& source);
  Status copy_contents(const Path& from, const Path& draft, const Path& to);
  void remove_abandoned_drafts(const Path& folder);
  /// Returns the file in `folder` whose permissions the part's file with that suffix should keep,
  /// or an empty path if the step is being saved for the first time.
  Result<Path> find_earlier_file(const Path& folder, const PartName& part, std::string_view suffix);
  /// Creates a draft with the permissions of `earlier`, or with the job's if there is no such file.
  Result<std::unique_ptr<File>> create_draft(const Path& path, const Path& earlier,
                                             Caching caching);
  Status write_draft(const Path& path, const Path& earlier, std::string_view contents);
  void remove_drafts(const Path& folder, const PartName& part);

  JobDirectory files_;
};

}  // namespace stoker::checkpoint
