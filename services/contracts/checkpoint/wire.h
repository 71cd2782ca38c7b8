#pragma once

#include "services/contracts/checkpoint/directory_view.h"
#include "services/contracts/checkpoint/plan.h"
#include "services/contracts/checkpoint/writer_options.h"
#include "services/rpc/message.h"
#include "services/schema/stager.capnp.h"

/// Converts between the types that a client and its stager share, and their messages.
namespace stoker::checkpoint {

/// Changes whenever a client and a stager of different releases would misunderstand each other.
inline constexpr uint32_t kProtocolVersion = 2;
Status check_protocol(uint32_t other_version);

void write_plan(const Plan& plan, schema::StagerPlan::Builder out);
Result<std::shared_ptr<const Plan>> read_plan(schema::StagerPlan::Reader in);

void write_options(const WriterOptions& options, schema::StagerOpen::Request::Builder out);
/// Fails unless they are valid.
Result<WriterOptions> read_options(schema::StagerOpen::Request::Reader in);

using Variables = capnp::List<schema::StagerOpen::Variable>;
void write_account(const Environment& account, Variables::Builder out);
Environment read_account(Variables::Reader in);

/// Leaves out the descriptor.
void write_view(const DirectoryView& view, schema::StagerDirectory::Builder out);
/// Also attaches the descriptor to `message`, which must have none yet.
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
/// Takes the view's descriptor, if it has one, off the front of `descriptors`.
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
