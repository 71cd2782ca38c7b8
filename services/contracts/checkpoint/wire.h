#pragma once

#include "services/contracts/checkpoint/directory_view.h"
#include "services/contracts/checkpoint/plan.h"
#include "services/contracts/checkpoint/writer_options.h"
#include "services/rpc/message.h"
#include "services/schema/stager.capnp.h"

/// Converts the types that a client and its stager share to and from their Cap'n Proto messages.
namespace stoker::checkpoint {

/// Raise this whenever a client and a stager of different releases would misunderstand each other.
inline constexpr uint32_t kProtocolVersion = 2;
/// Fails with `Unsupported` unless the other side's version is this one's.
Status check_protocol(uint32_t other_version);

void write_plan(const Plan& plan, schema::StagerPlan::Builder out);
Result<std::shared_ptr<const Plan>> read_plan(schema::StagerPlan::Reader in);

void write_options(const WriterOptions& options, schema::StagerOpen::Request::Builder out);
/// Fails if the options are invalid, or are of another protocol version.
Result<WriterOptions> read_options(schema::StagerOpen::Request::Reader in);

using Variables = capnp::List<schema::StagerOpen::Variable>;
void write_account(const Environment& account, Variables::Builder out);
Environment read_account(Variables::Reader in);

/// Writes all of a view but its descriptor, which cannot be part of a message's bytes.
void write_view(const DirectoryView& view, schema::StagerDirectory::Builder out);
/// Like `write_view`, and also attaches the descriptor to `message`. The reader takes it from the
/// front, so `message` must have no other descriptor yet.
template <class Message>
Status send_view(const DirectoryView& view, schema::StagerDirectory::Builder out,
                 Message& message) {
  write_view(view, out);
  if (view.descriptor) {
    STOKER_ASSIGN(Fd copy, duplicate(view.descriptor->get()));
    message.attach(std::move(copy));
    out.setHasDescriptor(true);
  }
  return {};
}
/// Reads a view, and takes its descriptor, if it has one, off the front of `descriptors`.
Result<DirectoryView> read_view(schema::StagerDirectory::Reader in, std::vector<Fd>& descriptors);

/// Numbers that may be absent travel as -1.
template <class T>
int64_t or_minus_one(const std::optional<T>& number) {
  return number ? static_cast<int64_t>(*number) : -1;
}
template <class T>
std::optional<T> unless_negative(int64_t number) {
  return number < 0 ? std::nullopt : std::optional(static_cast<T>(number));
}

}  // namespace stoker::checkpoint
