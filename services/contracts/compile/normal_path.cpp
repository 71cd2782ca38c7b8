#include "services/contracts/compile/normal_path.h"

#include "services/contracts/compile/memo.h"

namespace stoker::compile {

std::string lexically_normal(const std::string& path) {
  std::string normal = Path(path).lexically_normal();
  if (normal.size() > 1 && normal.ends_with('/')) {
    normal.pop_back();
  }
  return normal.empty() ? "." : normal;
}

std::string normalise(const Path& directory, const std::string& path) {
  std::string normal = lexically_normal(path);
  if (path.find("..") == std::string::npos) {
    return normal;
  }
  const FileStamp real = FileStamp::of(directory / path);
  if (real.same_file(FileStamp::of(directory / normal))) {
    return normal;
  }
  std::error_code missing;
  const Path resolved = std::filesystem::canonical(directory / path, missing);
  // If the path does not exist, use one under which no header can be found either.
  return missing ? "/dev/null" : resolved.native();
}

}  // namespace stoker::compile
