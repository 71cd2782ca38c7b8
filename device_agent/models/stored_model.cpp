#include "device_agent/models/stored_model.h"

#include "common/text.h"

namespace stoker::agent {

Status StoredModel::append(std::string_view file, ByteView bytes) {
  if (!open_file_ || file != open_name_) {
    if (file.empty() || file.size() > 255 || file.starts_with('.') || printable(file) != file ||
        file.find('/') != std::string_view::npos) {
      return fail(Code::kInvalidArgument, "\"{}\" cannot be the name of a model's file",
                  printable(file.substr(0, 255)));
    }
    if (++files_ > kMaxFiles) {
      return fail(Code::kOverloaded, "a model can have {} files of code", kMaxFiles);
    }
    STOKER_ASSIGN(open_file_, local_file_system().open(folder_.path() / file, OpenMode::kCreateNew,
                                                       Caching::kBuffered));
    open_name_ = file;
  }
  size_ += Bytes{bytes.size()};
  STOKER_ASSIGN(const Bytes end, open_file_->size());
  return open_file_->write_at(end.count, bytes);
}

}  // namespace stoker::agent
