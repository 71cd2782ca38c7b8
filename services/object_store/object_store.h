#pragma once

#include <functional>

#include "services/object_store/transport.h"

namespace stoker::s3 {

/// The operations of S3 that Stoker needs. Thread-safe. Its errors are those of `Transport`.
class ObjectStore {
 public:
  struct Options {
    /// The size of an upload's parts. It is raised for an object that would have more parts than S3
    /// allows.
    Bytes part_size = mebibytes(16);
    Duration silence_limit = 10s;
    int attempts = 5;
  };

  ObjectStore(Environment variables, Options options)
      : transport_(std::move(variables)), options_(options) {}

  AccountSource& accounts() { return transport_.accounts(); }

  Result<Response> get(const Url& url, Bytes limit);
  /// Reads as much of the range as the object has. If `etag` is given and the object has since been
  /// replaced, the error is `NotFound`.
  Result<Response> get_range(const Url& url, std::uint64_t offset, Bytes size,
                             const std::string& etag);

  /// Stores an object, which appears whole or not at all. A large one is sent in parts, several at
  /// a time.
  Status put(const Url& url, ByteView contents);
  /// Like `put`, for `size` bytes that are not all in memory. `fill` supplies them in order, on
  /// this thread, into one small buffer, and is asked for each piece once. An error from it ends
  /// the upload, and is returned unchanged.
  Status upload(const Url& url, Bytes size,
                const std::function<Status(std::span<std::byte> piece)>& fill);
  /// Like `put`, for an object that is those pieces laid end to end.
  Status put_joined(const Url& url, std::span<const ByteView> pieces);
  /// Has the store copy an object, a large one in parts. No bytes pass through this process. If
  /// the source changes meanwhile, the copy may have parts of both versions.
  Status copy(const Url& from, const Url& to);
  /// Stores an object in one request, unless it exists (`AlreadyExists`).
  Status put_new(const Url& url, ByteView contents);

  /// Removes an object. It is no error if there is none.
  Status remove(const Url& url);

  enum class Pages : std::uint8_t { kFirst, kAll };
  /// Returns the sorted names of the objects and prefixes directly beneath `prefix`.
  Result<std::vector<std::string>> list(const Url& prefix, Pages pages);

 private:
  /// Where the parts of one upload come from.
  struct Parts {
    Bytes total;
    /// The length of every part but the last.
    Bytes each;
    /// How many parts are sent at once. With 1, `read` is called in order, and its bytes are sent
    /// before the next call.
    unsigned in_flight;
    std::function<Result<ByteView>(std::uint64_t offset, std::size_t length, unsigned thread)> read;
  };
  /// Completes and sends the request for one part of an upload, and returns that part's ETag.
  using PartSender = std::function<Result<std::string>(Request& put, std::uint64_t offset,
                                                       std::size_t length, unsigned thread)>;

  Request request(const char* method, const Url& url) const;
  Status put_parts(const Url& url, const Parts& parts);
  Status upload_in_parts(const Url& url, const Parts& parts, const PartSender& send);
  Status send_and_join(const Url& url, const Parts& parts, const PartSender& send,
                       const std::string& upload);
  Result<Response> send_for_upload(const Request& request);

  Transport transport_;
  const Options options_;
};

}  // namespace stoker::s3
