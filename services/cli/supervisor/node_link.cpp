#include "services/cli/supervisor/node_link.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "common/catching.h"
#include "common/text.h"
#include "services/cli/supervisor/tcp_store.h"

namespace stoker::cli {

struct NodeLink::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  View view;
  int ranks_to_watch = 0;
  bool has_sign = false;
  std::string to_post;
  bool expects_news = false;
  bool is_done = false;

  /// Exchanges with the store about once a second, until it hangs up or the link is destroyed.
  Status talk(const Facts& facts) {
    STOKER_ASSIGN(TcpStore store, TcpStore::connect(facts.store_host, facts.store_port));
    const std::string prefix = fmt::format("stoker-run/{}/", facts.store_prefix);
    // A store that outlives the job's attempts still has the news of the earlier ones.
    STOKER_ASSIGN(const std::string old_news, store.get(prefix + "news"));
    int ranks_added = 0;
    std::int64_t own_signs = 0;
    std::unique_lock lock(mutex);
    while (!is_done) {
      const int more_ranks = ranks_to_watch - std::exchange(ranks_added, ranks_to_watch);
      const int sign = std::exchange(has_sign, false) ? 1 : 0;
      const std::string lines = std::exchange(to_post, {});
      lock.unlock();

      View fresh;
      if (!lines.empty()) {
        STOKER_TRY(store.append(prefix + "news", lines));
      }
      STOKER_ASSIGN(fresh.watched_ranks, store.add(prefix + "ranks", more_ranks));
      STOKER_ASSIGN(const std::int64_t signs, store.add(prefix + "signs", sign));
      own_signs += sign;
      fresh.signs_elsewhere = signs - own_signs;
      STOKER_ASSIGN(const std::string news, store.get(prefix + "news"));
      const std::string_view new_news =
          std::string_view(news).substr(std::min(old_news.size(), news.size()));
      for (const std::string_view line : split(trim(new_news), '\n')) {
        fresh.news.emplace_back(line);
      }

      lock.lock();
      view = std::move(fresh);
      const bool expected_news = expects_news;
      changed.wait_for(lock, view.news.empty() && !expects_news ? 1000ms : 100ms, [&] {
        return is_done || !to_post.empty() || expects_news != expected_news;
      });
    }
    return {};
  }
};

NodeLink::NodeLink(const Facts& facts) : shared_(std::make_shared<Shared>()) {
  // The thread is never joined, since a store that is stopped would keep it waiting for ever.
  const Status started = catching([&] {
    std::thread([shared = shared_, facts] {
      (void)catching([&] { return shared->talk(facts); });
      const std::scoped_lock lock(shared->mutex);
      shared->view.is_closed = true;
    }).detach();
  });
  if (!started) {
    shared_->view.is_closed = true;
  }
}

NodeLink::~NodeLink() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->is_done = true;
  shared_->changed.notify_one();
}

void NodeLink::set_watched_ranks(int count) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->ranks_to_watch = count;
}

void NodeLink::note_sign_of_life() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->has_sign = true;
}

void NodeLink::post(const std::string& line) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->to_post += line + '\n';
  shared_->changed.notify_one();
}

void NodeLink::expect_news() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->expects_news = true;
  shared_->changed.notify_one();
}

NodeLink::View NodeLink::view() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->view;
}

}  // namespace stoker::cli
