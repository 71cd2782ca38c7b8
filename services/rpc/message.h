#pragma once

#include <capnp/message.h>
#include <capnp/schema.h>
#include <capnp/serialize.h>

#include <memory>
#include <string_view>
#include <vector>

#include "common/bytes.h"
#include "common/fd.h"
#include "common/result.h"

namespace stoker::rpc {

inline constexpr Bytes kMaxBodySize = mebibytes(64);
inline constexpr std::size_t kMaxDescriptors = 64;

/// A serialized body and the descriptors that travel with it.
struct Payload {
  /// This owns the memory that `words` points to.
  std::shared_ptr<const void> owner;
  kj::ArrayPtr<const capnp::word> words;
  std::vector<Fd> descriptors;
};

/// Serializes a message. The error is `InvalidArgument` if it exceeds the limits above.
Result<Payload> pack(capnp::MessageBuilder& message, std::vector<Fd> descriptors = {});

/// Reads every field that `schema` knows, so that no later read can throw. `InvalidArgument` if
/// the words are not such a struct.
Status validate(kj::ArrayPtr<const capnp::word> words, capnp::StructSchema schema);

/// A request or reply being written.
template <class Root>
class Outgoing {
 public:
  typename Root::Builder get() { return root_; }
  typename Root::Builder* operator->() { return &root_; }
  /// Passes a descriptor along. They arrive in the order attached.
  void attach(Fd descriptor) { descriptors_.push_back(std::move(descriptor)); }

  /// Serializes the message. The attached descriptors move into the payload, so a second call gives
  /// the same fields without them.
  Result<Payload> pack() { return rpc::pack(*message_, std::exchange(descriptors_, {})); }

 private:
  std::unique_ptr<capnp::MallocMessageBuilder> message_ =
      std::make_unique<capnp::MallocMessageBuilder>();
  typename Root::Builder root_ = message_->initRoot<Root>();
  std::vector<Fd> descriptors_;
};

/// A validated request or reply. Copies share the message, and readers are valid while any copy
/// lives. Any thread may read it.
template <class Root>
class Incoming {
 public:
  static Result<Incoming> from(Payload payload) {
    STOKER_TRY(validate(payload.words, capnp::Schema::from<Root>()));
    return Incoming(std::make_shared<State>(std::move(payload)));
  }

  typename Root::Reader get() const { return state_->root; }
  const typename Root::Reader* operator->() const { return &state_->root; }
  /// Takes the descriptors that came with the message, so a second call gets none. A peer may send
  /// any number, so check how many there are.
  std::vector<Fd> take_descriptors() const {
    return std::exchange(state_->payload.descriptors, {});
  }

 private:
  struct State {
    explicit State(Payload received)
        : payload(std::move(received)),
          reader(payload.words, {.traversalLimitInWords = kj::maxValue}),
          root(reader.getRoot<Root>()) {}
    Payload payload;
    capnp::FlatArrayMessageReader reader;
    typename Root::Reader root;
  };

  explicit Incoming(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

/// These convert between Cap'n Proto's blobs and the standard library's views, without copying.
inline std::string_view view(capnp::Text::Reader text) { return {text.cStr(), text.size()}; }
inline std::string_view view(capnp::Data::Reader data) {
  return {reinterpret_cast<const char*>(data.begin()), data.size()};
}
inline capnp::Data::Reader data(ByteView bytes) {
  return {reinterpret_cast<const capnp::byte*>(bytes.data()), bytes.size()};
}
inline capnp::Data::Reader data(std::string_view text) { return data(bytes_of(text)); }

}  // namespace stoker::rpc
