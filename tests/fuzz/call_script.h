#pragma once

#include <capnp/dynamic.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/files/file_system.h"
#include "services/rpc/endpoint.h"

namespace stoker::fuzz {

/// Fills a message from Cap'n Proto's text format. False if it is not one.
bool decode_text(std::string_view text, capnp::DynamicStruct::Builder message);

struct Method {
  template <class Schema>
  static Method of() {
    return {capnp::Schema::from<Schema>(), capnp::Schema::from<typename Schema::Request>(),
            capnp::Schema::from<typename Schema::Reply>()};
  }
  std::string name() const { return self.getShortDisplayName(); }

  capnp::StructSchema self;
  capnp::StructSchema request;
  capnp::StructSchema reply;
};

/// Calls to one daemon, as text that survives mutation better than the wire's bytes. Each line is
///
///     [WORD...] METHOD (FIELD = VALUE, ...)
///
/// and `$name` is the value that a field of that name had in the latest reply. The words are:
///
///     second    Use the second of two sessions.
///     memfd     Attach some sealed memory.
///     nowait    Go on without the answer.
///     repeat    Ask again until the reply has a ticket.
///     refused   An error is the right answer.
///     quit      End the session afterwards.
///
/// Every absolute path in a request is moved beneath one folder, and a request that might name
/// another place is not sent.
class CallScript {
 public:
  using Variables = std::map<std::string, std::string>;

  /// Empty if any line is malformed.
  static std::optional<CallScript> parse(std::string_view text, const std::vector<Method>& methods);

  /// Whether every call was answered as the script says. Throws if the daemon blames itself, sends
  /// a malformed reply, or stops answering.
  bool play(const rpc::Endpoint& endpoint, const Path& folder, Variables variables) const;

 private:
  struct Line {
    Method method;
    std::string words;
    std::string fields;

    bool says(std::string_view word) const { return words.find(word) != std::string::npos; }
  };

  std::vector<Line> lines_;
};

/// Sends any frames in a session of their own, and returns whether they got a reply and no error.
bool send_frames(const rpc::Endpoint& endpoint, const std::vector<std::string>& frames);

}  // namespace stoker::fuzz
