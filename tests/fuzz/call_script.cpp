#include "tests/fuzz/call_script.h"

#include <capnp/serialize-text.h>

#include <algorithm>

#include "common/random.h"
#include "common/shared_memory.h"
#include "common/text.h"
#include "services/rpc/frame_socket.h"
#include "services/rpc/side_socket.h"
#include "services/schema/rpc.capnp.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using capnp::DynamicList;
using capnp::DynamicStruct;
using capnp::DynamicValue;

constexpr std::size_t kMostLines = 32;
/// The library's parser recurses with no limit of its own.
constexpr int kMostNesting = 8;
constexpr Duration kHang = 60s;

/// A client that sends whatever it is given.
class Session {
 public:
  explicit Session(const rpc::Endpoint& endpoint)
      : paths_(must(rpc::SocketPaths::open(endpoint))),
        side_(must(rpc::SideSocket::connect(paths_.side_path(), name_))) {
    socket_.set(zmq::sockopt::routing_id, rpc::routing_name(name_));
    socket_.set(zmq::sockopt::linger, 0);
    socket_.connect(paths_.rpc_address());
  }

  void send(const std::vector<std::string>& frames) {
    for (const std::string& frame : frames) {
      socket_.send(zmq::buffer(frame),
                   &frame == &frames.back() ? zmq::send_flags::none : zmq::send_flags::sndmore);
    }
  }

  void send(const Method& method, capnp::MessageBuilder& request, bool with_memory) {
    rpc::Outgoing<schema::RequestHeader> header;
    header->setVersion(schema::PROTOCOL_VERSION);
    header->setId(++last_id_);
    header->setMethod(method.self.getProto().getId());
    if (with_memory) {
      std::vector<Fd> memory;
      memory.push_back(must(duplicate(memory_.descriptor())));
      must(side_.send(last_id_, memory));
      header->setDescriptors(1);
    }
    send({rpc::to_frame(must(header.pack())).to_string(),
          rpc::to_frame(must(rpc::pack(request))).to_string()});
  }

  /// The answer to the latest call, or to any if there was none. Empty at the deadline.
  std::optional<Result<rpc::Payload>> receive(Deadline deadline) {
    while (true) {
      socket_.set(zmq::sockopt::rcvtimeo, deadline.poll_timeout());
      zmq::message_t head;
      zmq::message_t body;
      if (TEMP_FAILURE_RETRY(zmq_msg_recv(head.handle(), socket_.handle(), 0)) < 0) {
        return std::nullopt;
      }
      expect(head.more() && socket_.recv(body) && !body.more(), "a reply has two frames");
      const auto header = must(rpc::parse_frame<schema::ReplyHeader>(std::move(head)));
      if (header->getDescriptors() > 0) {
        must(side_.take(header->getId(), header->getDescriptors()));
      }
      const Error error{Code{header->getErrorCode()}, header->getErrorMessage()};
      expect(error.code != Code::kInternal && error.code <= kLastCode,
             "the daemon does not blame itself: " + error.message);
      if (last_id_ == 0 || header->getId() == last_id_) {
        return header->getErrorCode() == 0 ? must(rpc::to_payload(std::move(body)))
                                           : Result<rpc::Payload>(error);
      }
    }
  }

  /// Returns once the daemon has taken all that was sent.
  void ping() {
    capnp::MallocMessageBuilder request;
    request.initRoot<schema::Ping::Request>();
    send(Method::of<schema::Ping>(), request, false);
    const auto answer = receive(Deadline::after(kHang));
    expect(answer && answer->ok(), "the daemon still answers");
  }

 private:
  static zmq::context_t& context() {
    static zmq::context_t shared;
    return shared;
  }

  std::uint64_t name_ = random_u64();
  rpc::SocketPaths paths_;
  rpc::SideSocket side_;
  zmq::socket_t socket_{context(), zmq::socket_type::dealer};
  SharedMemory memory_ = must(SharedMemory::create("fuzz", kibibytes(8)));
  std::uint64_t last_id_ = 0;
};

/// An unknown variable is 0.
std::string expand(std::string_view text, const CallScript::Variables& variables) {
  std::string expanded;
  for (std::size_t at = text.find('$'); at != std::string_view::npos; at = text.find('$')) {
    const std::size_t end = std::min(text.find_first_of(",)] ", at), text.size());
    const auto found = variables.find(std::string(text.substr(at + 1, end - at - 1)));
    expanded.append(text.substr(0, at)).append(found == variables.end() ? "0" : found->second);
    text.remove_prefix(end);
  }
  return expanded.append(text);
}

void remember(DynamicStruct::Reader reply, CallScript::Variables& variables) {
  for (const auto field : reply.getSchema().getFields()) {
    if (!reply.has(field)) {
      continue;
    }
    const DynamicValue::Reader value = reply.get(field);
    if (value.getType() == DynamicValue::STRUCT) {
      remember(value.as<DynamicStruct>(), variables);
    } else if (value.getType() == DynamicValue::UINT || value.getType() == DynamicValue::TEXT) {
      variables[field.getProto().getName()] = capnp::TextCodec().encode(value).cStr();
    }
  }
}

template <class Parent, class Place>
bool confine_member(Parent parent, Place place, DynamicValue::Builder member, const Path& folder);

/// Moves absolute paths beneath `folder`. False if something may climb, or be a URL or a PATH.
bool confine(DynamicValue::Builder value, const Path& folder) {
  bool confined = true;
  if (value.getType() == DynamicValue::STRUCT) {
    auto record = value.as<DynamicStruct>();
    for (const auto field : record.getSchema().getFields()) {
      confined &= !record.has(field) || confine_member(record, field, record.get(field), folder);
    }
  } else if (value.getType() == DynamicValue::LIST) {
    auto list = value.as<DynamicList>();
    for (unsigned i = 0; i < list.size(); ++i) {
      confined &= confine_member(list, i, list[i], folder);
    }
  }
  return confined;
}

template <class Parent, class Place>
bool confine_member(Parent parent, Place place, DynamicValue::Builder member, const Path& folder) {
  if (member.getType() != DynamicValue::TEXT && member.getType() != DynamicValue::DATA) {
    return confine(member, folder);
  }
  const std::string text(rpc::view(member.asReader().as<capnp::Data>()));
  if (text.starts_with('/')) {
    const std::string moved = folder.native() + text;
    parent.set(place, capnp::Text::Reader(moved.c_str(), moved.size()));
  }
  return text.find("..") == std::string::npos && text.find(":/") == std::string::npos;
}

}  // namespace

bool decode_text(std::string_view text, DynamicStruct::Builder message) {
  int depth = 0;
  for (const char letter : text) {
    depth += letter == '(' || letter == '[' ? 1 : 0;
    depth -= depth > 0 && (letter == ')' || letter == ']') ? 1 : 0;
    if (depth > kMostNesting) {
      return false;
    }
  }
  const std::string terminated(text);
  return kj::runCatchingExceptions([&] { capnp::TextCodec().decode(terminated, message); }) ==
         nullptr;
}

std::optional<CallScript> CallScript::parse(std::string_view text,
                                            const std::vector<Method>& methods) {
  CallScript script;
  for (const std::string_view line : split(text, '\n')) {
    if (line.empty()) {
      continue;
    }
    const std::string_view words = line.substr(0, line.find(" ("));
    const auto method =
        std::ranges::find(methods, words.substr(words.rfind(' ') + 1), &Method::name);
    if (method == methods.end() || script.lines_.size() == kMostLines) {
      return std::nullopt;
    }
    const std::string fields(line.substr(words.size()));
    // Variables are not known yet. Checking the rest now spares most inputs the start of a daemon.
    if (capnp::MallocMessageBuilder request;
        fields.find('$') == std::string::npos &&
        !decode_text(fields, request.initRoot<DynamicStruct>(method->request))) {
      return std::nullopt;
    }
    script.lines_.push_back({*method, std::string(words), fields});
  }
  return script.lines_.empty() ? std::nullopt : std::optional(std::move(script));
}

bool CallScript::play(const rpc::Endpoint& endpoint, const Path& folder,
                      Variables variables) const {
  std::array<std::optional<Session>, 2> sessions;
  const auto call = [&](const Line& line, Session& session) {
    capnp::MallocMessageBuilder request;
    const auto root = request.initRoot<DynamicStruct>(line.method.request);
    if (!decode_text(expand(line.fields, variables), root) || !confine(root, folder)) {
      return false;
    }
    for (const Deadline deadline = Deadline::after(max_wait); !deadline.expired();) {
      session.send(line.method, request, line.says("memfd"));
      if (line.says("nowait")) {
        session.ping();
        return true;
      }
      const auto answer = session.receive(deadline);
      if (!answer || !answer->ok()) {
        return answer && line.says("refused");
      }
      must(rpc::validate((*answer)->words, line.method.reply));
      capnp::FlatArrayMessageReader reply((*answer)->words);
      remember(reply.getRoot<DynamicStruct>(line.method.reply), variables);
      if (!line.says("repeat") || variables["ticket"] != "0") {
        return !line.says("refused");
      }
    }
    return false;
  };
  bool as_written = true;
  for (const Line& line : lines_) {
    std::optional<Session>& session = sessions.at(line.says("second") ? 1 : 0);
    as_written &= call(line, session ? *session : session.emplace(endpoint));
    if (line.says("quit")) {
      session.reset();
    }
  }
  (sessions[0] ? *sessions[0] : sessions[0].emplace(endpoint)).ping();
  return as_written;
}

bool send_frames(const rpc::Endpoint& endpoint, const std::vector<std::string>& frames) {
  Session session(endpoint);
  session.send(frames);
  const auto answer = session.receive(Deadline::after(kHang));
  expect(answer.has_value(), "every request is answered");
  return answer->ok();
}

}  // namespace stoker::fuzz
