#include "services/rpc/message.h"

#include <capnp/dynamic.h>

namespace stoker::rpc {
namespace {

bool is_pointer(capnp::Type type) {
  return type.isStruct() || type.isList() || type.isText() || type.isData();
}

/// Cap'n Proto checks a pointer only when it is followed, so follow them all.
void visit(const capnp::DynamicValue::Reader& value) {
  if (value.getType() == capnp::DynamicValue::STRUCT) {
    const auto record = value.as<capnp::DynamicStruct>();
    for (const auto field : record.getSchema().getFields()) {
      if (is_pointer(field.getType()) && record.has(field)) {
        visit(record.get(field));
      }
    }
  } else if (value.getType() == capnp::DynamicValue::LIST) {
    const auto list = value.as<capnp::DynamicList>();
    if (is_pointer(list.getSchema().getElementType())) {
      for (const auto& element : list) {
        visit(element);
      }
    }
  }
}

}  // namespace

Result<Payload> pack(capnp::MessageBuilder& message, std::vector<Fd> descriptors) {
  const Bytes size{capnp::computeSerializedSizeInWords(message) * sizeof(capnp::word)};
  if (size > kMaxBodySize) {
    return fail(Code::kInvalidArgument, "a message of {} is over the limit of {}", size,
                kMaxBodySize);
  }
  if (descriptors.size() > kMaxDescriptors) {
    return fail(Code::kInvalidArgument, "a message with {} descriptors is over the limit of {}",
                descriptors.size(), kMaxDescriptors);
  }
  const auto words = std::make_shared<kj::Array<capnp::word>>(capnp::messageToFlatArray(message));
  return Payload{words, words->asPtr(), std::move(descriptors)};
}

Status validate(kj::ArrayPtr<const capnp::word> words, capnp::StructSchema schema) {
  try {
    // The limit stops a small message whose pointers overlap from reading as a huge one.
    capnp::FlatArrayMessageReader reader(words, {.traversalLimitInWords = 2 * words.size() + 4096});
    if (words.size() > 0) {
      visit(reader.getRoot<capnp::DynamicStruct>(schema));
      return {};
    }
    return fail(Code::kInvalidArgument, "malformed message: it is empty");
  } catch (const kj::Exception& problem) {
    return fail(Code::kInvalidArgument, "malformed message: {}", problem.getDescription().cStr());
  }
}

}  // namespace stoker::rpc
