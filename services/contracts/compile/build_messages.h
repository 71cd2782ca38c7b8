#pragma once

#include "services/contracts/compile/build_spec.h"
#include "services/schema/compile.capnp.h"

/// Converts builds to and from the messages of services/schema/compile.capnp. What is read is
/// copied, so it may outlive the message.
namespace stoker::compile {

/// `InvalidArgument` if an item does not have the length of a digest.
Result<std::vector<Digest>> read_digests(capnp::List<capnp::Data>::Reader list);
/// `list` must have been made as long as `digests`.
void write_digests(const std::vector<Digest>& digests, capnp::List<capnp::Data>::Builder list);

/// Writes the contents of input files. `list` must have been made as long as `contents`.
void write_contents(const std::vector<std::string>& contents,
                    capnp::List<capnp::Data>::Builder list);

void write_toolchain(const ToolchainName& name, schema::CompileToolchain::Builder message);
Result<ToolchainName> read_toolchain(schema::CompileToolchain::Reader message);

void write_spec(const BuildSpec& spec, schema::CompileJob::Builder message);
/// `InvalidArgument` if a digest is malformed, or if an inline source would be written outside
/// `kSourceDirectory`.
Result<BuildSpec> read_spec(schema::CompileJob::Reader message);

}  // namespace stoker::compile
