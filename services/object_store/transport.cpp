#include "services/object_store/transport.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <pugixml.hpp>

#include "common/catching.h"
#include "common/interrupt.h"
#include "common/random.h"
#include "common/text.h"
#include "services/object_store/signature.h"

namespace stoker::s3 {
namespace {

constexpr Duration kFirstPause = 100ms;
constexpr Duration kLongestPause = 4s;
constexpr Duration kLongestConnect = 5s;
constexpr int kMostSilences = 2;
constexpr Bytes kLongestError = kibibytes(64);
/// The error codes with which stores report an upload that arrived changed or cut short.
constexpr std::array<std::string_view, 4> kDamagedUpload{
    "BadDigest", "InvalidDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"};

/// What a refusal says beyond its error.
struct RefusalHints {
  bool is_throttled = false;
  bool has_expired = false;
};

/// The bytes of one exchange, as libcurl's callbacks see them.
struct Streams {
  ByteView unsent;
  std::string received;
  Bytes limit;
  Duration silence_limit;
  /// While a store joins an upload's parts or makes a copy, which can take minutes, it sends only
  /// an occasional space. Such an exchange has no minimum speed, and times out only at
  /// `silence_ends`.
  bool may_trickle;
  Deadline silence_ends = Deadline::after(silence_limit);
  Deadline next_interrupt_check = Deadline::after(kInterruptPeriod);
  /// This becomes an error when a callback ends the exchange, because it was interrupted or ran out
  /// of memory.
  Status callback_status{};
};

std::string escape(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.empty() ? "" : text.data(), static_cast<int>(text.size())),
      curl_free);
  return escaped.get();
}

/// Returns the object's key, escaped and with a slash in front.
std::string escaped_path(const Url& url) {
  std::string path;
  for (const Path& name : Path(url.key)) {
    path += "/" + escape(name.native());
  }
  return path;
}

std::string address_of(const Account& account, const Request& request) {
  const std::string& bucket = request.url.bucket;
  const std::string& amazon = account.amazon_host;
  std::string address = fmt::format("{}/{}", account.endpoint, bucket);
  if (account.endpoint.empty()) {
    // Amazon's wildcard certificate does not cover a bucket with a dot in its name, so such a
    // bucket goes in the path and not in the host name.
    address = bucket.find('.') == std::string::npos ? fmt::format("https://{}.{}", bucket, amazon)
                                                    : fmt::format("https://{}/{}", amazon, bucket);
  }
  address += escaped_path(request.url);
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    address += fmt::format("{}{}={}", std::exchange(separator, '&'), name, escape(value));
  }
  return address;
}

void connect_streams(CURL* curl, Streams& streams) {
  const curl_read_callback read = [](char* into, size_t, size_t most, void* user) {
    ByteView& unsent = static_cast<Streams*>(user)->unsent;
    const size_t count = text_of(unsent).copy(into, most);
    unsent = unsent.subspan(count);
    return count;
  };
  const curl_write_callback write = [](char* bytes, size_t, size_t count, void* user) {
    auto& state = *static_cast<Streams*>(user);
    state.callback_status = catching([&] { state.received.append(bytes, count); });
    state.silence_ends = Deadline::after(state.silence_limit);
    return state.callback_status && state.received.size() <= state.limit.count ? count : 0;
  };
  curl_easy_setopt(curl, CURLOPT_READFUNCTION, read);
  curl_easy_setopt(curl, CURLOPT_READDATA, &streams);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, write);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &streams);
}

/// libcurl reports progress at least once a second, even while the store says nothing.
void watch_progress(CURL* curl, Streams& streams) {
  const curl_xferinfo_callback gives_up = [](void* user, curl_off_t, curl_off_t, curl_off_t,
                                             curl_off_t) {
    auto& state = *static_cast<Streams*>(user);
    if (state.callback_status && state.next_interrupt_check.expired()) {
      state.callback_status = check_interrupt();
      state.next_interrupt_check = Deadline::after(kInterruptPeriod);
    }
    return !state.callback_status || (state.may_trickle && state.silence_ends.expired()) ? 1 : 0;
  };
  if (streams.may_trickle) {
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 0L);
  }
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, gives_up);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &streams);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
}

void set_options(CURL* curl, const Account& account, const Request& request) {
  using std::chrono::ceil;
  const std::string_view method = request.method;
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method);
  curl_easy_setopt(curl, CURLOPT_NOBODY, method == "HEAD" ? 1L : 0L);
  if (method == "PUT" || method == "POST") {
    curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
  }
  if (!account.ca_bundle.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, account.ca_bundle.c_str());
  }
  // These are set even if empty, or libcurl would read this process's variables, not the account's.
  curl_easy_setopt(curl, CURLOPT_PROXY, account.proxy.c_str());
  curl_easy_setopt(curl, CURLOPT_NOPROXY, account.unproxied_hosts.c_str());
  curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, 1L << 20);
  curl_easy_setopt(
      curl, CURLOPT_CONNECTTIMEOUT,
      ceil<std::chrono::seconds>(std::min(request.silence_limit, kLongestConnect)).count());
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1024L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                   ceil<std::chrono::seconds>(request.silence_limit).count());
}

std::string header_of(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value
                                                                                 : "";
}

Bytes object_size(CURL* curl) {
  const std::string range = header_of(curl, "Content-Range");
  const std::string digits =
      range.empty() ? header_of(curl, "Content-Length") : range.substr(range.rfind('/') + 1);
  Bytes size;
  std::from_chars(digits.data(), digits.data() + digits.size(), size.count);
  return size;
}

Code code_of(CURLcode outcome) {
  switch (outcome) {
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_ABORTED_BY_CALLBACK:
      return Code::kTimeout;
    case CURLE_URL_MALFORMAT:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_WRITE_ERROR:
      return Code::kInvalidArgument;
    default:
      return Code::kOutage;
  }
}

Error error_of_reply(const Account& account, long status, const std::string& body,
                     RefusalHints& hints) {
  pugi::xml_document document;
  document.load_buffer(body.data(), body.size());
  const std::string name = document.child("Error").child_value("Code");
  // MinIO says "SlowDownRead" or "SlowDownWrite". R2 and GCS answer 429, for example to a second
  // write of one key within a second.
  hints.is_throttled = status == 429 || (status == 503 && name.starts_with("SlowDown"));
  // MinIO reports an expired session token as "InvalidAccessKeyId".
  hints.has_expired =
      name == "ExpiredToken" || (name == "InvalidAccessKeyId" && !account.session_token.empty());
  Code code = Code::kStorageError;
  if (status >= 500 || status == 200 || status == 408 || status == 409 || status == 429 ||
      name == "RequestTimeout" || hints.has_expired ||
      std::ranges::count(kDamagedUpload, name) != 0) {
    code = status == 501 ? Code::kUnsupported : Code::kOutage;
  } else if (name == "NoSuchKey" || name == "NoSuchUpload") {
    code = Code::kNotFound;
  } else if (status == 404) {
    // A proxy with no store behind it answers a bare 404, which must not be taken to mean that a
    // run has no checkpoints.
    code = name == "NoSuchBucket" ? Code::kInvalidArgument : Code::kOutage;
  } else if (status == 401 || status == 403) {
    code = Code::kPermissionDenied;
  } else if (status == 412) {
    code = Code::kAlreadyExists;
  } else if (status == 416) {
    code = Code::kCorrupt;
  }
  return fail(code, "the store answered {} {} {}{}", status, printable(name),
              printable(document.child("Error").child_value("Message")),
              status == 301 ? "; set AWS_REGION to the bucket's" : "");
}

/// Whether the body reports success. A copy, or the completion of an upload, can fail, or be cut
/// short, after its status of 200 has been sent.
bool is_result(const std::string& body) {
  pugi::xml_document document;
  return document.load_buffer(body.data(), body.size()) &&
         std::string_view(document.document_element().name()).ends_with("Result");
}

Result<Response> exchange(CURL* curl, const Account& account, const Request& request,
                          RefusalHints& hints) {
  const std::string address = address_of(account, request);
  std::map<std::string, std::string> amazon_headers = request.amazon_headers;
  if (const std::optional<Url>& source = request.copy_source) {
    amazon_headers["x-amz-copy-source"] = "/" + source->bucket + escaped_path(*source);
  }
  STOKER_ASSIGN(std::vector<std::string> lines,
                signed_headers(account, request.method, address, request.body, amazon_headers));
  lines.insert(lines.end(), request.headers.begin(), request.headers.end());
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& line : lines) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  }
  const bool answers_late = std::string_view(request.method) == "POST" || request.copy_source;
  Streams streams{request.body,
                  {},
                  std::max(request.longest_reply, kLongestError),
                  request.silence_limit,
                  answers_late};
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, address.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  set_options(curl, account, request);
  connect_streams(curl, streams);
  watch_progress(curl, streams);

  const CURLcode outcome = curl_easy_perform(curl);
  STOKER_TRY(streams.callback_status);
  if (outcome != CURLE_OK) {
    return fail(code_of(outcome), "{}: {}", address.substr(0, address.find('/', 8)),
                outcome == CURLE_WRITE_ERROR
                    ? fmt::format("the reply is over the limit of {}", streams.limit)
                    : curl_easy_strerror(outcome));
  }
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  if (status / 100 != 2 || (answers_late && !is_result(streams.received))) {
    return error_of_reply(account, status, streams.received, hints);
  }
  return Response{std::move(streams.received), header_of(curl, "ETag"), object_size(curl)};
}

}  // namespace

Transport::Transport(Environment variables) : accounts_(std::move(variables)) {}

Transport::~Transport() {
  for (CURL* curl : idle_) {
    curl_easy_cleanup(curl);
  }
}

Result<Response> Transport::send(const Request& request) {
  int silences = 0;
  Duration pause = kFirstPause;
  // Amazon throttles a burst, such as many ranks restoring, for the seconds that it takes to scale.
  const Deadline throttling_ends = Deadline::after(kMostSilences * request.silence_limit);
  for (int attempts = 1;; ++attempts, pause = std::min(2 * pause, kLongestPause)) {
    STOKER_ASSIGN(const Account account, accounts_.current());
    bool throttled = false;
    Result<Response> response = attempt(account, request, throttled);
    if (response) {
      return response;
    }
    const Code code = response.error().code;
    silences += code == Code::kTimeout ? 1 : 0;
    const bool waits_out_throttling =
        throttled && request.attempts > 1 && !throttling_ends.expired();
    if ((code != Code::kTimeout && code != Code::kOutage) ||
        (attempts >= request.attempts && !waits_out_throttling) || silences == kMostSilences) {
      return fail(code == Code::kTimeout ? Code::kOutage : code, "{}: {}",
                  printable(request.url.text()), response.error().message);
    }
    STOKER_TRY(sleep_unless_interrupted(pause / 2 + Duration(random_u64() % (pause.count() / 2))));
  }
}

Result<Response> Transport::attempt(const Account& account, const Request& request,
                                    bool& throttled) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  std::unique_lock lock(mutex_);
  CURL* const curl = idle_.empty() ? curl_easy_init() : idle_.back();
  if (started != CURLE_OK || curl == nullptr) {
    return fail(Code::kOutOfMemory, "cannot start libcurl");
  }
  std::erase(idle_, curl);
  lock.unlock();
  RefusalHints hints;
  Result<Response> response = exchange(curl, account, request, hints);
  throttled = hints.is_throttled;
  if (hints.has_expired) {
    accounts_.note_expired(account);
  }
  lock.lock();
  idle_.push_back(curl);
  return response;
}

}  // namespace stoker::s3
