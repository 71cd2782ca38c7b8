// Many nodes' caches at once, as one cluster cache sees them: each client has a CURVE connection of
// its own. Every reply is checked. bench/cluster_cache.py runs this, and it prints a line of JSON.
// Usage: bench_cluster_cache_clients KEY@HOST:PORT CLIENTS REQUESTS VALUE_BYTES put|get

#include <sys/resource.h>

#include <algorithm>
#include <latch>
#include <list>
#include <mutex>
#include <random>

#include "services/contracts/cache/wire.h"
#include "services/stack/connect.h"

namespace stoker::cache {
namespace {

constexpr Duration kRequestTimeout = 2min;
/// Readers share this many keys, as the nodes of one job ask for the same kernels.
constexpr unsigned kSharedKeys = 256;

struct Load {
  unsigned clients;
  unsigned requests;
  std::size_t value_size;
  bool writes;
};

struct Tally {
  std::mutex mutex;
  std::vector<double> seconds;
  unsigned wrong = 0;
  unsigned lost = 0;
};

/// Incompressible values. Each is a window on one buffer of noise, at an offset that its number
/// gives, so that a reply can be checked without keeping a copy.
class Values {
 public:
  explicit Values(std::size_t size) : size_(size), noise_(size + kPlaces, '\0') {
    std::ranges::generate(noise_, std::mt19937(size));
  }

  std::string name(unsigned number) const { return fmt::format("bench/{}/{}", size_, number); }
  std::string_view at(unsigned number) const { return {&noise_[number % kPlaces], size_}; }

 private:
  static constexpr unsigned kPlaces = 1U << 20U;
  std::size_t size_;
  std::string noise_;
};

rpc::Request<schema::CachePut> put_request(const Values& values, unsigned number) {
  rpc::Request<schema::CachePut> request;
  auto item = request->initItems(1)[0];
  write_key({"default", values.name(number)}, item.initKey());
  item.initValue().setBytes(rpc::data(values.at(number)));
  return request;
}

/// One simulated node, which sends its next request as soon as the last has been answered.
struct Client {
  const Load& load;
  const Values& values;
  Tally& tally;
  std::latch& finished;
  unsigned number;
  rpc::ChannelOptions options;
  rpc::Channel channel{options};
  unsigned sent = 0;

  void next() {
    if (sent == load.requests) {
      finished.count_down();
      return;
    }
    const unsigned entry = (number * load.requests) + sent++;
    load.writes ? put(kSharedKeys + entry) : get(entry % kSharedKeys);
  }

  template <class Method, class Check>
  void send(rpc::Request<Method>& request, Check is_right) {
    const Instant began = std::chrono::steady_clock::now();
    channel.send<Method>(request, Deadline::after(kRequestTimeout), [=, this](const auto& reply) {
      const bool wrong = reply && !is_right(reply->get());
      {
        const std::scoped_lock lock(tally.mutex);
        tally.seconds.push_back(to_seconds(std::chrono::steady_clock::now() - began));
        tally.lost += reply ? 0 : 1;
        tally.wrong += wrong ? 1 : 0;
      }
      next();
    });
  }

  void put(unsigned entry) {
    auto request = put_request(values, entry);
    send<schema::CachePut>(request, [this](auto reply) { return reply.getOutcomes().size() == 1; });
  }

  void get(unsigned entry) {
    rpc::Request<schema::CacheGet> request;
    request->setRoom(kMaxRemoteValue.count);
    write_key({"default", values.name(entry)}, request->initKeys(1)[0]);
    send<schema::CacheGet>(request, [this, entry](auto reply) {
      const auto found = reply.getFound();
      return found.size() == 1 && found[0].isValue() &&
             rpc::view(found[0].getValue().getBytes()) == values.at(entry);
    });
  }
};

Status run(const std::string& address, const Load& load) {
  STOKER_ASSIGN(rpc::ChannelOptions options, channel_options({}, Daemon::kCache, address));
  options.silence_limit = kRequestTimeout;
  const Values values(load.value_size);
  Tally tally;
  std::latch finished(load.clients);
  std::list<Client> clients;
  for (unsigned number = 0; number < load.clients; ++number) {
    rpc::Channel& channel =
        clients.emplace_back(load, values, tally, finished, number, options).channel;
    auto request = put_request(values, number % kSharedKeys);
    STOKER_TRY(channel.call<schema::CachePut>(request, Deadline::after(kRequestTimeout)));
  }
  for (unsigned number = load.clients; number < kSharedKeys; ++number) {
    auto request = put_request(values, number);
    STOKER_TRY(
        clients.front().channel.call<schema::CachePut>(request, Deadline::after(kRequestTimeout)));
  }

  fmt::print("connected\n");
  (void)std::fflush(stdout);
  const Instant began = std::chrono::steady_clock::now();
  std::ranges::for_each(clients, &Client::next);
  finished.wait();
  const double took = to_seconds(std::chrono::steady_clock::now() - began);
  std::ranges::sort(tally.seconds);
  const std::size_t count = tally.seconds.size();
  fmt::print(R"({{"requests": {}, "lost": {}, "wrong": {}, "seconds": {}, "p50": {}, "p99": {}}})"
             "\n",
             count, tally.lost, tally.wrong, took, tally.seconds[count / 2],
             tally.seconds[count * 99 / 100]);
  (void)std::fflush(stdout);
  return {};
}

}  // namespace
}  // namespace stoker::cache

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  const auto number = [&](std::size_t at) {
    return static_cast<unsigned>(std::stoul(words.at(at)));
  };
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  const stoker::Status ran =
      stoker::cache::run(words.at(1), {number(2), number(3), number(4), words.at(5) == "put"});
  if (!ran) {
    fmt::print(stderr, "{}\n", ran.error().message);
  }
  return ran ? 0 : 1;
}
