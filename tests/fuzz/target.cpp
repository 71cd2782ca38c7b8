#include "tests/fuzz/target.h"

#include <cstdlib>

#include "common/files/temporary_directory.h"
#include "services/host/log.h"

namespace stoker::fuzz {

std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& some : {config_targets(), compile_targets(), cache_targets(),
                           object_store_targets(), checkpoint_targets(), ring_targets(),
                           model_targets(), vulkan_targets(), daemon_targets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

const Path& scratch() {
  static const TemporaryDirectory folder = [] {
    auto made = must(TemporaryDirectory::create());
    std::filesystem::current_path(made.path());
    ::clearenv();
    for (const char* name : {"HOME", "PATH", "TMPDIR"}) {
      ::setenv(name, made.path().c_str(), 1);
    }
    log::set_level("error");
    return made;
  }();
  return folder.path();
}

Path fresh_folder(std::string_view name) {
  Path folder = scratch() / name;
  must(local_file_system().remove(folder));
  must(local_file_system().make_directories(folder));
  return folder;
}

void write_file(const Path& path, std::string_view contents) {
  const auto file = must(local_file_system().open(path, OpenMode::kCreate, Caching::kBuffered));
  must(file->write_at(0, bytes_of(contents)));
}

}  // namespace stoker::fuzz
