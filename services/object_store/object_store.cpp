#include "services/object_store/object_store.h"

#include <algorithm>
#include <pugixml.hpp>
#include <sstream>

#include "common/parallel.h"

namespace stoker::s3 {
namespace {

constexpr std::uint64_t kMostParts = 10'000;
constexpr int kMostPages = 10'000;
constexpr Bytes kLargestListing = mebibytes(128);
constexpr unsigned kPartsInFlight = 8;
/// A store joins the parts before it answers.
constexpr Duration kCompletionPatience = 1min;

Result<pugi::xml_node> parse_reply(pugi::xml_document& document, const Response& response,
                                   const char* root, const Url& url) {
  if (!document.load_buffer(response.body.data(), response.body.size()) || !document.child(root)) {
    return fail(Code::kStorageError, "{}: the reply is no {}; is the endpoint an S3 store?",
                url.text(), root);
  }
  return document.child(root);
}

std::string completion_of(const std::vector<std::string>& etags) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  for (std::size_t i = 0; i < etags.size(); ++i) {
    pugi::xml_node part = root.append_child("Part");
    part.append_child("PartNumber").text() = i + 1;
    part.append_child("ETag").text() = etags[i].c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return text.str();
}

}  // namespace

Request ObjectStore::request(const char* method, const Url& url) const {
  return {
      .method = method, .url = url, .patience = options_.patience, .attempts = options_.attempts};
}

Result<Response> ObjectStore::get(const Url& url, Bytes limit) {
  Request get = request("GET", url);
  get.longest_reply = limit;
  return transport_.send(get);
}

Result<Response> ObjectStore::get_range(const Url& url, std::uint64_t offset, Bytes size,
                                        const std::string& etag) {
  Request get = request("GET", url);
  get.headers = {fmt::format("Range: bytes={}-{}", offset, offset + size.count - 1)};
  get.longest_reply = size;
  Result<Response> response = transport_.send(get);
  if (!response && response.error().code == Code::kCorrupt && etag.empty()) {
    return Response{};  // An empty object has no range at all.
  }
  if (response && !etag.empty() && response->etag != etag) {
    return fail(Code::kNotFound, "{} was replaced while it was being read", url.text());
  }
  return response;
}

Status ObjectStore::put(const Url& url, ByteView contents) {
  if (Bytes{contents.size()} > options_.part_size) {
    return put_in_parts(url, contents);
  }
  Request put = request("PUT", url);
  put.body = contents;
  STOKER_TRY(transport_.send(put));
  return {};
}

Status ObjectStore::put_new(const Url& url, ByteView contents) {
  Request put = request("PUT", url);
  put.headers = {"If-None-Match: *"};
  put.body = contents;
  STOKER_TRY(transport_.send(put));
  return {};
}

Status ObjectStore::put_in_parts(const Url& url, ByteView contents) {
  Request begin = request("POST", url);
  begin.query = {{"uploads", ""}};
  STOKER_ASSIGN(const Response begun, transport_.send(begin));
  pugi::xml_document document;
  STOKER_ASSIGN(const auto root,
                parse_reply(document, begun, "InitiateMultipartUploadResult", url));
  const std::string upload = root.child_value("UploadId");

  const Status uploaded = upload_parts(url, contents, upload);
  if (uploaded) {
    return {};
  }
  Request abort = request("DELETE", url);
  abort.query = {{"uploadId", upload}};
  abort.attempts = 1;
  abort.patience = 2s;
  (void)transport_.send(abort);
  // The store has lost the upload, or completed it and lost its answer. Another will do no harm.
  return uploaded.error().code == Code::kNotFound ? Error{Code::kOutage, uploaded.error().message}
                                                  : uploaded.error();
}

Status ObjectStore::upload_parts(const Url& url, ByteView contents, const std::string& upload) {
  const std::uint64_t part_size =
      std::max(options_.part_size.count, (contents.size() + kMostParts - 1) / kMostParts);
  std::vector<std::string> etags((contents.size() + part_size - 1) / part_size);
  STOKER_TRY(run_parallel(etags.size(), kPartsInFlight, [&](size_t index, unsigned) -> Status {
    Request put = request("PUT", url);
    put.query = {{"partNumber", std::to_string(index + 1)}, {"uploadId", upload}};
    const ByteView rest = contents.subspan(index * part_size);
    put.body = rest.first(std::min(part_size, rest.size()));
    STOKER_ASSIGN(const Response stored, transport_.send(put));
    etags[index] = stored.etag;
    return {};
  }));
  const std::string parts = completion_of(etags);
  Request complete = request("POST", url);
  complete.query = {{"uploadId", upload}};
  complete.body = bytes_of(parts);
  complete.patience = kCompletionPatience;
  STOKER_TRY(transport_.send(complete));
  return {};
}

Status ObjectStore::remove(const Url& url) {
  const Result<Response> removed = transport_.send(request("DELETE", url));
  return removed || removed.error().code == Code::kNotFound ? Status() : removed.error();
}

Result<std::vector<std::string>> ObjectStore::list(const Url& prefix, Pages pages) {
  const std::string start = prefix.key.empty() ? "" : prefix.key + "/";
  Request get = request("GET", {prefix.bucket, ""});
  get.query = {{"delimiter", "/"}, {"list-type", "2"}, {"prefix", start}};
  std::vector<std::string> names;
  Bytes held;
  int pages_read = 0;
  for (bool more = true; more; ++pages_read) {
    if (pages_read == kMostPages || held > kLargestListing) {
      return fail(Code::kStorageError,
                  "{}: the listing is over the limit of {} pages or {} of names; give each run a "
                  "prefix of its own",
                  prefix.text(), kMostPages, kLargestListing);
    }
    STOKER_ASSIGN(const Response page, transport_.send(get));
    pugi::xml_document document;
    STOKER_ASSIGN(const auto root, parse_reply(document, page, "ListBucketResult", prefix));
    for (const auto& [group, field] :
         {std::pair("Contents", "Key"), {"CommonPrefixes", "Prefix"}}) {
      for (const pugi::xml_node entry : root.children(group)) {
        std::string_view name = entry.child_value(field);
        name.remove_suffix(name.ends_with('/') ? 1 : 0);
        if (name.size() > start.size() && name.starts_with(start)) {
          held += Bytes{sizeof(std::string) + names.emplace_back(name.substr(start.size())).size()};
        }
      }
    }
    const std::string next = root.child_value("NextContinuationToken");
    more = root.child("IsTruncated").text().as_bool() && (pages == Pages::kAll || names.empty());
    if (more && (next.empty() || std::exchange(get.query["continuation-token"], next) == next)) {
      return fail(Code::kStorageError, "{}: the store's listing does not advance", prefix.text());
    }
  }
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

}  // namespace stoker::s3
