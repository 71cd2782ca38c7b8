#pragma once

#include <memory>
#include <string>
#include <vector>

#include "services/cli/supervisor/member.h"

namespace stoker::cli {

/// Shares signs of life, and news of failures, with the `stoker run` of the job's other nodes. They
/// meet in the job's own c10d store, so they need no address or port of their own.
///
/// A thread talks to the store, and no call here waits for it. That the supervisor does this, and
/// not a rank, lets a node show life while its ranks hold Python's lock.
class NodeLink {
 public:
  struct View {
    /// How many ranks the nodes that have joined are watching, this one included.
    std::int64_t watched_ranks = 0;
    /// This grows whenever another node has seen a sign of life.
    std::int64_t signs_elsewhere = 0;
    /// What the nodes have posted, oldest first.
    std::vector<std::string> news;
    /// Whether the store has hung up, or could not be reached.
    bool is_closed = false;
  };

  /// Joins the store that a rank has named.
  explicit NodeLink(const Facts& facts);
  NodeLink(const NodeLink&) = delete;
  NodeLink& operator=(const NodeLink&) = delete;
  ~NodeLink();

  void set_watched_ranks(int count);
  void note_sign_of_life();
  /// Adds a line of text to every node's `news`.
  void post(const std::string& line);
  /// Has the store read more often from now on, since it may be about to end with a failed node.
  void expect_news();
  View view() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace stoker::cli
