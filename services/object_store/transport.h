#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "services/object_store/account_source.h"
#include "services/object_store/url.h"

namespace stoker::s3 {

struct Request {
  const char* method = "GET";
  Url url;
  /// The query's parameters. A map keeps them sorted, which the signature requires.
  std::map<std::string, std::string> query{};
  std::vector<std::string> headers{};
  /// Headers whose names start with "x-amz-", in lower case. The signature must cover those.
  std::map<std::string, std::string> amazon_headers{};
  /// For a PUT, the object whose bytes the store takes in place of a body.
  std::optional<Url> copy_source{};
  ByteView body{};
  Bytes longest_reply = mebibytes(16);
  /// An attempt times out once the store has been silent for this long.
  Duration silence_limit = 10s;
  int attempts = 5;
};

struct Response {
  std::string body;
  std::string etag;
  /// The size of the whole object, even if only a range or the headers were asked for.
  Bytes size;
};

/// Signed requests to a store, with retries, over connections that it keeps. Thread-safe, and not
/// for use across a fork.
///
/// `Outage` means that the store stayed unreachable or busy, `NotFound` that there is no such
/// object or upload, `AlreadyExists` that a precondition failed, and `Cancelled` that the calling
/// thread was interrupted. The store checks the body of every PUT, and a damaged one is sent again.
class Transport {
 public:
  /// The account is found from `variables`, by an `AccountSource`.
  explicit Transport(Environment variables);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  AccountSource& accounts() { return accounts_; }
  /// Sends a request and waits for its reply. One that meets an outage is tried up to `attempts`
  /// times, and one that times out is tried twice. A throttled one is retried for twice
  /// `silence_limit`.
  Result<Response> send(const Request& request);

 private:
  /// Sets `throttled` if the store asks its clients to slow down.
  Result<Response> attempt(const Account& account, const Request& request, bool& throttled);

  AccountSource accounts_;
  std::mutex mutex_;
  /// libcurl handles that are not in use. Each keeps its connection open.
  std::vector<void*> idle_;
};

}  // namespace stoker::s3
