#pragma once

#include "common/json.h"
#include "common/text.h"
#include "services/client/model/zip_archive.h"

namespace stoker::model {

using Json = nlohmann::json;

/// The size limit on a member that is read as text: the generated code, or any JSON.
inline constexpr Bytes kLargestText = mebibytes(256);

/// Parses a member of the archive. Throws `Json::exception` if it is not JSON.
inline Result<Json> read_json(const ZipArchive& zip, const std::string& name) {
  static constexpr int kDeepest = 256;
  STOKER_ASSIGN(const std::string text, zip.read(name, kLargestText));
  bool too_deep = false;
  // Limit the depth. The parser does not recurse, but copying or printing its result does, and
  // could overflow the stack.
  Json value = Json::parse(text, [&](int depth, Json::parse_event_t, Json&) {
    too_deep = too_deep || depth > kDeepest;
    return !too_deep;
  });
  if (too_deep) {
    return fail(Code::kInvalidArgument, "its member \"{}\" nests more than {} deep",
                printable(name), kDeepest);
  }
  return value;
}

/// Makes the `Unsupported` error for an archive in which `what` is pickled.
inline Error needs_unpickling(std::string_view what) {
  return fail(Code::kUnsupported,
              "it needs unpickling, which Stoker never does to a model, for \"{}\"; export it with "
              "plain tensors only, and no tensor subclasses or custom objects",
              printable(what));
}

}  // namespace stoker::model
