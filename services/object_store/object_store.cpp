#include "services/object_store/object_store.h"

#include <algorithm>
#include <array>
#include <pugixml.hpp>
#include <sstream>

#include "common/catching.h"
#include "common/interrupt.h"
#include "common/parallel.h"

namespace stoker::s3 {
namespace {

constexpr std::uint64_t kMostParts = 10'000;
constexpr int kMostPages = 10'000;
constexpr Bytes kLargestListing = mebibytes(128);
constexpr unsigned kPartsInFlight = 8;
constexpr Bytes kUploadBuffer = mebibytes(8);
/// The parts of a copy are this many times as large as an upload's, since they take no memory here.
constexpr std::uint64_t kCopiedPartFactor = 4;
/// A store joins an upload's parts, or makes a copy, before it answers. So those requests may be
/// silent for longer.
constexpr Duration kCompletionSilenceLimit = 1min;

Result<pugi::xml_node> parse_reply(pugi::xml_document& document, const Response& response,
                                   const char* root, const Url& url) {
  if (!document.load_buffer(response.body.data(), response.body.size()) || !document.child(root)) {
    return fail(Code::kStorageError, "{}: the reply is no {}; is the endpoint an S3 store?",
                url.text(), root);
  }
  return document.child(root);
}

Bytes part_size_for(Bytes total, Bytes preferred) {
  return std::max(preferred, Bytes{(total.count + kMostParts - 1) / kMostParts});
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
  return {.method = method,
          .url = url,
          .silence_limit = options_.silence_limit,
          .attempts = options_.attempts};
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
  const Bytes size{contents.size()};
  return put_parts(url,
                   {size, part_size_for(size, options_.part_size), kPartsInFlight,
                    [&](std::uint64_t offset, std::size_t length, unsigned) -> Result<ByteView> {
                      return contents.subspan(offset, length);
                    }});
}

Status ObjectStore::upload(const Url& url, Bytes size,
                           const std::function<Status(std::span<std::byte>)>& fill) {
  const Bytes each = part_size_for(size, std::min(options_.part_size, kUploadBuffer));
  std::vector<std::byte> buffer;
  STOKER_TRY(catching([&] { buffer.resize(std::min(size, each).count); }));
  return put_parts(
      url, {size, each, 1, [&](std::uint64_t, std::size_t length, unsigned) -> Result<ByteView> {
              const auto piece = std::span(buffer).first(length);
              STOKER_TRY(piece.empty() ? Status() : fill(piece));
              return ByteView(piece);
            }});
}

Status ObjectStore::put_joined(const Url& url, std::span<const ByteView> pieces) {
  std::vector<std::uint64_t> starts = {0};
  for (const ByteView piece : pieces) {
    starts.push_back(starts.back() + piece.size());
  }
  std::array<std::vector<std::byte>, kPartsInFlight> buffers;
  const auto read = [&](std::uint64_t offset, std::size_t length,
                        unsigned thread) -> Result<ByteView> {
    std::vector<std::byte>& joined = buffers.at(thread);
    joined.clear();
    for (size_t index = std::ranges::upper_bound(starts, offset) - starts.begin() - 1;
         joined.size() < length; ++index) {
      const ByteView rest = pieces[index].subspan(offset + joined.size() - starts[index]);
      if (joined.empty() && rest.size() >= length) {
        return rest.first(length);
      }
      const ByteView taken = rest.first(std::min(rest.size(), length - joined.size()));
      STOKER_TRY(catching([&] { joined.reserve(length); }));
      joined.insert(joined.end(), taken.begin(), taken.end());
    }
    return ByteView(joined);
  };
  const Bytes size{starts.back()};
  return put_parts(url, {size, part_size_for(size, std::min(options_.part_size, kUploadBuffer)),
                         kPartsInFlight, read});
}

Status ObjectStore::copy(const Url& from, const Url& to) {
  STOKER_ASSIGN(const Response first, get_range(from, 0, {1}, ""));
  const auto send_copy = [&](Request& put) {
    put.copy_source = from;
    put.silence_limit = kCompletionSilenceLimit;
    return transport_.send(put);
  };
  const Bytes each = part_size_for(first.size, {options_.part_size.count * kCopiedPartFactor});
  const auto copy_part = [&](Request& put, std::uint64_t offset, std::size_t length,
                             unsigned) -> Result<std::string> {
    put.amazon_headers["x-amz-copy-source-range"] =
        fmt::format("bytes={}-{}", offset, offset + length - 1);
    STOKER_ASSIGN(const Response copied, send_copy(put));
    pugi::xml_document document;
    STOKER_ASSIGN(const auto root, parse_reply(document, copied, "CopyPartResult", to));
    return std::string(root.child_value("ETag"));
  };
  if (first.size <= each) {
    Request put = request("PUT", to);
    STOKER_TRY(send_copy(put));
  } else {
    STOKER_TRY(upload_in_parts(to, {first.size, each, kPartsInFlight, {}}, copy_part));
  }
  return {};
}

Status ObjectStore::put_new(const Url& url, ByteView contents) {
  Request put = request("PUT", url);
  put.headers = {"If-None-Match: *"};
  put.body = contents;
  STOKER_TRY(transport_.send(put));
  return {};
}

Status ObjectStore::put_parts(const Url& url, const Parts& parts) {
  if (parts.total <= parts.each) {
    Request put = request("PUT", url);
    STOKER_ASSIGN(put.body, parts.read(0, parts.total.count, 0));
    STOKER_TRY(transport_.send(put));
    return {};
  }
  const auto put_part = [&](Request& put, std::uint64_t offset, std::size_t length,
                            unsigned thread) -> Result<std::string> {
    STOKER_ASSIGN(put.body, parts.read(offset, length, thread));
    STOKER_ASSIGN(const Response stored, send_for_upload(put));
    return stored.etag;
  };
  return upload_in_parts(url, parts, put_part);
}

Status ObjectStore::upload_in_parts(const Url& url, const Parts& parts, const PartSender& send) {
  Request begin = request("POST", url);
  begin.query = {{"uploads", ""}};
  STOKER_ASSIGN(const Response begun, transport_.send(begin));
  pugi::xml_document document;
  STOKER_ASSIGN(const auto root,
                parse_reply(document, begun, "InitiateMultipartUploadResult", url));
  const std::string upload = root.child_value("UploadId");

  Status uploaded = send_and_join(url, parts, send, upload);
  if (!uploaded) {
    // Abort the upload, even after an interrupt, or the store would keep its parts and charge for
    // them.
    const InterruptScope uninterrupted([] { return false; });
    Request abort = request("DELETE", url);
    abort.query = {{"uploadId", upload}};
    abort.attempts = 1;
    abort.silence_limit = 2s;
    (void)transport_.send(abort);
  }
  return uploaded;
}

Status ObjectStore::send_and_join(const Url& url, const Parts& parts, const PartSender& send,
                                  const std::string& upload) {
  const std::uint64_t each = parts.each.count;
  std::vector<std::string> etags((parts.total.count + each - 1) / each);
  STOKER_TRY(
      run_parallel(etags.size(), parts.in_flight, [&](size_t index, unsigned thread) -> Status {
        Request put = request("PUT", url);
        put.query = {{"partNumber", std::to_string(index + 1)}, {"uploadId", upload}};
        const std::uint64_t offset = index * each;
        STOKER_ASSIGN(etags[index],
                      send(put, offset, std::min(each, parts.total.count - offset), thread));
        return {};
      }));
  const std::string list = completion_of(etags);
  Request complete = request("POST", url);
  complete.query = {{"uploadId", upload}};
  complete.body = bytes_of(list);
  complete.silence_limit = kCompletionSilenceLimit;
  STOKER_TRY(send_for_upload(complete));
  return {};
}

Result<Response> ObjectStore::send_for_upload(const Request& request) {
  Result<Response> response = transport_.send(request);
  // The store has lost the upload, or completed it and its answer was lost. Either way it is safe
  // to upload again, which is what `Outage` tells the caller.
  if (!response && response.error().code == Code::kNotFound) {
    return Error{Code::kOutage, response.error().message};
  }
  return response;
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
