#include "services/cli/supervisor/tcp_store.h"

#include <netdb.h>
#include <sys/socket.h>

#include <memory>

namespace stoker::cli {
namespace {

// A request is one of these bytes and then its operands. Numbers are in the host's byte order.
constexpr char kValidate = 0;
constexpr char kCompareSet = 2;
constexpr char kAdd = 4;
constexpr char kAppend = 9;
constexpr std::uint32_t kValidationNumber = 0x3C85F7CE;

constexpr Bytes kLargestValue = mebibytes(16);

template <class Number>
std::string store_number(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string store_text(const std::string& text) {
  return store_number<std::uint64_t>(text.size()) + text;
}

}  // namespace

Result<TcpStore> TcpStore::connect(const std::string& host, int port) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found) != 0) {
    return fail(Code::kUnavailable, "cannot find {}", host);
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, ::freeaddrinfo);
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    Fd socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (socket && ::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0) {
      TcpStore store(std::move(socket));
      STOKER_TRY(store.send(kValidate + store_number(kValidationNumber)));
      return store;
    }
  }
  return fail_errno("cannot reach the store at {}:{}", host, port);
}

Result<std::int64_t> TcpStore::add(const std::string& key, std::int64_t amount) {
  STOKER_TRY(send(kAdd + store_text(key) + store_number(amount)));
  std::int64_t total = 0;
  STOKER_TRY(receive(&total, sizeof total));
  return total;
}

Status TcpStore::append(const std::string& key, const std::string& text) {
  return send(kAppend + store_text(key) + store_text(text));
}

Result<std::string> TcpStore::get(const std::string& key) {
  // The store's own `get` fails for a missing key. A comparison that does not match changes
  // nothing, and returns the value, or what was expected if there is none.
  const std::string absent = "?";
  STOKER_TRY(send(kCompareSet + store_text(key) + store_text(absent) + store_text(absent)));
  std::uint64_t size = 0;
  STOKER_TRY(receive(&size, sizeof size));
  if (size > kLargestValue.count) {
    return fail(Code::kOverloaded, "the store's value is over {}", kLargestValue);
  }
  std::string value(size, '\0');
  STOKER_TRY(receive(value.data(), size));
  return value == absent ? "" : value;
}

Status TcpStore::send(const std::string& request) {
  return write_all(socket_.get(), bytes_of(request));  // `stoker run` blocks SIGPIPE.
}

Status TcpStore::receive(void* into, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count = ::recv(socket_.get(), static_cast<char*>(into) + done, size - done, 0);
    if (count <= 0) {
      return fail(Code::kUnavailable, "the store has hung up");
    }
    done += count;
  }
  return {};
}

}  // namespace stoker::cli
