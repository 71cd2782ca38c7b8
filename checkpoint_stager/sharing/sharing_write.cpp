#include "checkpoint_stager/sharing/sharing_write.h"

#include "checkpoint_stager/sharing/expected_file.h"
#include "checkpoint_stager/sharing/shared_damage.h"
#include "checkpoint_stager/sharing/split.h"
#include "common/catching.h"
#include "common/parallel.h"
#include "common/random.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

/// One try at storing a part as a `Split` says. Call `share`, then `check` and `write`, which
/// may run side by side, and last `finish` if all succeeded. Unless the index may have been stored,
/// its files are removed when it is destroyed.
class SplitWrite {
 public:
  SplitWrite(StepStore& store, const Path& folder, const PartName& part, const Image& image,
             const StoredPart& earlier, Split split)
      : store_(store),
        folder_(folder),
        part_(part),
        image_(image),
        earlier_(earlier),
        split_(std::move(split)) {
    SplitSuffix suffix{random_hex(SplitSuffix::kTokenDigits / 2), 1,
                       static_cast<uint32_t>(split_.written.size() + split_.shared.size())};
    for (; suffix.number <= suffix.count; ++suffix.number) {
      files_.push_back({suffix.text()});
    }
  }
  SplitWrite(const SplitWrite&) = delete;
  SplitWrite& operator=(const SplitWrite&) = delete;
  ~SplitWrite() {
    run_or_report([this] { remove_files(); });
  }

  /// Puts the earlier part's files in the folder.
  Status share() {
    if (split_.shared.empty()) {
      // Splitting is of no use unless the next save can share, so try that on a small file.
      const Path trial = begin_file(0);
      STOKER_TRY(store_.share_file(earlier_.path_of(kIndexSuffix), trial, part_));
      return store_.files().remove(trial);
    }
    for (size_t i = 0; i < split_.shared.size(); ++i) {
      const Path from = earlier_.path_of(earlier_.files[split_.shared[i]].suffix);
      STOKER_TRY(store_.share_file(from, begin_file(split_.written.size() + i), part_));
    }
    return {};
  }

  /// Fails unless the shared files hold the slot's bytes.
  Status check() {
    for (size_t i = 0; i < split_.shared.size(); ++i) {
      STOKER_TRY(check_file(split_.written.size() + i, split_.shared[i]));
    }
    return {};
  }

  /// Stores the files that are not shared.
  Status write() {
    for (size_t number = 0; number < split_.written.size(); ++number) {
      STOKER_TRY(write_file(number));
    }
    return {};
  }

  /// Stores the index, and returns the part as it is stored.
  Result<StoredPart> finish() {
    const std::vector<Item>& items = image_.plan().items();
    STOKER_TRY(image_.mark_nans_in(split_.layout));
    StoredPart stored(folder_, part_.save, part_.rank, items, split_.layout, files_);
    const std::string index = encode_index(part_.save, part_.rank, items, split_.layout, files_);
    std::vector<Path> made = std::exchange(made_, {});
    if (const Status indexed = store_.write_index(folder_, part_, index); !indexed) {
      // An object store that gave no answer may still store the index.
      const Result<FileInfo> found = indexed.error().code == Code::kOutage
                                         ? FileInfo()
                                         : store_.files().info(stored.path_of(kIndexSuffix));
      if (!found && found.error().code == Code::kNotFound) {
        made_ = std::move(made);
      }
      return indexed.error();
    }
    return stored;
  }

  [[nodiscard]] const WriteTotals& totals() const { return totals_; }
  /// After `check` has failed, the records that were not as their checksums promised.
  [[nodiscard]] const std::vector<ExpectedFile::Entry>& suspects() const { return suspects_; }

 private:
  [[nodiscard]] Path path_of(size_t number) const {
    return folder_ / part_file_name(part_.save, part_.rank, files_[number].suffix);
  }

  Path begin_file(size_t number) { return made_.emplace_back(path_of(number)); }

  [[nodiscard]] ExpectedFile expect(size_t number) const {
    return {static_cast<uint32_t>(number), image_.plan().items(), split_.layout,
            image_.framed_layout(), image_.bytes()};
  }

  // The file is read by its new name, so what is checked is what this step keeps, whatever becomes
  // of the earlier step. An unchanged ETag would prove nothing, since a store may keep it for bytes
  // that have rotted.
  Status check_file(size_t number, uint32_t old_number) {
    const ExpectedFile expected = expect(number);
    const Path from = earlier_.path_of(earlier_.files[old_number].suffix);
    if (!expected.is_framed_alike()) {
      return fail(Code::kUnsupported, "{} is laid out in another way", from);
    }
    files_[number].size = earlier_.files[old_number].size;
    files_[number].crc = expected.crc();
    const Path path = path_of(number);
    STOKER_ASSIGN(const auto file, store_.files().open(path, OpenMode::kRead, Caching::kDirect));
    STOKER_ASSIGN(const Bytes size, file->size());
    if (size.count < files_[number].size) {
      suspects_ = expected.entries();
    } else {
      STOKER_ASSIGN(suspects_, expected.compare(*file));
    }
    totals_.shared += expected.used();
    return suspects_.empty() ? Status()
                             : fail(Code::kCorrupt, "{} does not hold the same bytes", from);
  }

  Status write_file(size_t number) {
    const Split::Written& file = split_.written[number];
    std::vector<ByteView> runs;
    runs.reserve(file.runs.size());
    for (const auto [offset, size] : file.runs) {
      runs.push_back(image_.bytes().subspan(offset, size));
    }
    files_[number].size = file.size;
    files_[number].crc = expect(number).crc();
    totals_.written += Bytes{file.size};
    return store_.write_runs(begin_file(number), part_, runs);
  }

  void remove_files() {
    for (const Path& path : made_) {
      if (!store_.files().remove(path)) {
        return;  // Each further try could take as long to fail. What is left goes with the step.
      }
    }
    if (!made_.empty()) {
      (void)store_.files().remove_if_empty(folder_);
    }
  }

  StepStore& store_;
  const Path& folder_;
  const PartName& part_;
  const Image& image_;
  const StoredPart& earlier_;
  Split split_;
  std::vector<DataFile> files_;
  std::vector<Path> made_;
  std::vector<ExpectedFile::Entry> suspects_;
  WriteTotals totals_;
};

/// Returns how to split the part, if that pays. A state whose tensors all change does not wait for
/// its framing here, so that its write can follow behind that.
Result<std::optional<Split>> choose_split(const Image& image, const PartHistory& history) {
  if (!history.last ||
      !may_split(*history.last, image.plan(), image.checksums(), history.expects_unchanged)) {
    return std::nullopt;
  }
  STOKER_TRY(image.framing_outcome());
  return plan_split(*history.last, image.plan().items(), image.framed_layout());
}

void remember_whole(const Path& folder, const PartName& part, const Image& image,
                    PartHistory& history) {
  const std::vector<Item>& items = image.plan().items();
  const Layout& layout = image.framed_layout();
  history.expects_unchanged = !history.last || plan_split(*history.last, items, layout);
  history.last.emplace(folder, part.save, part.rank, items, layout,
                       one_data_file(layout.size, image.file_crc()));
}

}  // namespace

Result<WriteTotals> write_sharing(StepStore& store, const Path& folder, const PartName& part,
                                  const std::shared_ptr<const Image>& image, PartHistory& history) {
  WriteTotals whole{image->size()};
  if (image->size() < kLeastShared) {
    STOKER_TRY(store.write_part(folder, part, image));
    return whole;
  }
  const std::scoped_lock lock(history.mutex);
  if (!std::exchange(history.has_searched_directory, true)) {
    history.last = find_stored_part(store.files(), store.path(), part.rank);
  }
  std::vector<ExpectedFile::Entry> suspects;
  STOKER_ASSIGN(std::optional<Split> split, choose_split(*image, history));
  if (split && history.last) {
    SplitWrite write(store, folder, part, *image, *history.last, *std::move(split));
    Status shared = catching([&] { return write.share(); });
    // A store that cannot share refuses at every save, which is worth saying only once.
    const bool is_news = shared || !std::exchange(history.has_logged_refusal, true);
    if (shared) {
      STOKER_TRY(run_parallel(2, 2, [&](size_t task, unsigned /*thread*/) -> Status {
        if (task == 0) {
          return write.write();
        }
        shared = catching([&] { return write.check(); });
        return {};
      }));
    }
    if (shared) {
      STOKER_ASSIGN(history.last, write.finish());
      history.expects_unchanged = true;
      return write.totals();
    }
    if (shared.error().code == Code::kOutage && !store.probe()) {
      return shared.error();
    }
    suspects = write.suspects();
    if (is_news) {
      log::warning("rank {}'s part of {} shares nothing with earlier steps: {}", part.rank, folder,
                   shared.error().message);
    }
  }
  const Status written = store.write_part(folder, part, image);
  // This comes after the write, which may be making the only sound step, and before the commit, so
  // that pruning does not count the damaged ones.
  if (!suspects.empty()) {
    whole.damaged_steps = mark_damaged_steps(store.files(), store.path(), part.rank, suspects);
  }
  STOKER_TRY(written);
  remember_whole(folder, part, *image, history);
  return whole;
}

}  // namespace stoker::checkpoint
