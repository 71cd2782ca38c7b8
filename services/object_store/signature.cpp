#include "services/object_store/signature.h"

#include <fmt/chrono.h>
#include <openssl/evp.h>
#include <sodium.h>

#include <array>
#include <map>

#include "common/digest.h"
#include "common/text.h"

namespace stoker::s3 {
namespace {

const unsigned char* as_unsigned(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

/// Hashes with OpenSSL, which unlike libsodium uses the processor's instructions for SHA-256.
Result<std::string> hash(const EVP_MD* kind, ByteView bytes) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), &size, kind, nullptr) != 1) {
    return fail(Code::kUnsupported, "this host's OpenSSL does not compute {}, which S3 needs",
                OBJ_nid2sn(EVP_MD_type(kind)));
  }
  return std::string(digest.begin(), digest.begin() + size);
}

Result<std::string> sha256_hex(ByteView bytes) {
  STOKER_ASSIGN(const std::string digest, hash(EVP_sha256(), bytes));
  return to_hex(bytes_of(digest));
}

Result<std::string> md5_base64(ByteView bytes) {
  STOKER_ASSIGN(const std::string digest, hash(EVP_md5(), bytes));
  std::array<char, sodium_base64_ENCODED_LEN(EVP_MAX_MD_SIZE, sodium_base64_VARIANT_ORIGINAL)>
      text{};
  return std::string(sodium_bin2base64(text.data(), text.size(), as_unsigned(digest), digest.size(),
                                       sodium_base64_VARIANT_ORIGINAL));
}

std::string hmac(std::string_view key, std::string_view text) {
  std::array<unsigned char, crypto_auth_hmacsha256_BYTES> code{};
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, as_unsigned(key), key.size());
  crypto_auth_hmacsha256_update(&state, as_unsigned(text), text.size());
  crypto_auth_hmacsha256_final(&state, code.data());
  return {code.begin(), code.end()};
}

/// Removes and returns all before the first of `ends`.
std::string_view take_until(std::string_view& text, std::string_view ends) {
  const std::string_view front = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(front.size());
  return front;
}

}  // namespace

Result<std::vector<std::string>> signed_headers(
    const Account& account, std::string_view method, std::string_view address, ByteView body,
    const std::map<std::string, std::string>& amazon_headers) {
  const bool is_tls = lower_case(take_until(address, ":")) == "https";
  address.remove_prefix(std::min(address.size(), std::string_view("://").size()));
  const std::string_view host = take_until(address, "/?");
  const std::string_view path = take_until(address, "?");
  const std::string_view query = address.substr(address.empty() ? 0 : 1);

  // Under TLS nobody can change the body on its way, so the signature need not cover it. That saves
  // hashing it a second time.
  std::string payload = "UNSIGNED-PAYLOAD";
  if (!is_tls || body.empty()) {
    STOKER_ASSIGN(payload, sha256_hex(body));
  }
  const std::string time = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(std::time(nullptr)));
  std::map<std::string_view, std::string> headers{
      {"host", std::string(host)}, {"x-amz-content-sha256", payload}, {"x-amz-date", time}};
  for (const auto& [name, value] : amazon_headers) {
    headers[name] = printable(value);
  }
  if (method == "PUT" && !headers.contains("x-amz-copy-source")) {
    STOKER_ASSIGN(headers["content-md5"], md5_base64(body));
  }
  if (!account.session_token.empty()) {
    headers["x-amz-security-token"] = printable(account.session_token);
  }
  std::vector<std::string> lines;
  std::string names;
  std::string request = fmt::format("{}\n{}\n{}\n", method, path.empty() ? "/" : path, query);
  for (const auto& [name, value] : headers) {
    lines.push_back(fmt::format("{}: {}", name, value));
    names += fmt::format("{}{}", names.empty() ? "" : ";", name);
    request += fmt::format("{}:{}\n", name, value);
  }
  request += fmt::format("\n{}\n{}", names, payload);

  const std::string scope = fmt::format("{}/{}/s3/aws4_request", time.substr(0, 8), account.region);
  std::string key = "AWS4" + account.secret;
  for (const Path& part : Path(scope)) {
    key = hmac(key, part.native());
  }
  STOKER_ASSIGN(const std::string request_hash, sha256_hex(bytes_of(request)));
  const std::string signature =
      hmac(key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", time, scope, request_hash));
  lines.push_back(
      fmt::format("Authorization: AWS4-HMAC-SHA256 Credential={}, SignedHeaders={}, Signature={}",
                  printable(account.key_id + "/" + scope), names, to_hex(bytes_of(signature))));
  return lines;
}

}  // namespace stoker::s3
