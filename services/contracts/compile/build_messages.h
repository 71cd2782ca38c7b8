#pragma once

#include "services/contracts/compile/build_spec.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// `InvalidArgument` unless each has a digest's length.
Result<std::vector<Digest>> read_digests(capnp::List<capnp::Data>::Reader list);
/// `list` must be as long as `digests`.
void write_digests(const std::vector<Digest>& digests, capnp::List<capnp::Data>::Builder list);

/// Writes the contents of input files. `list` must have been made as long as `contents`.
void write_contents(const std::vector<std::string>& contents,
                    capnp::List<capnp::Data>::Builder list);

void write_toolchain(const ToolchainName& name, schema::CompileToolchain::Builder message);
Result<ToolchainName> read_toolchain(schema::CompileToolchain::Reader message);

void write_spec(const BuildSpec& spec, schema::CompileJob::Builder message);
/// `InvalidArgument` unless the build is safe to lay out on disk.
Result<BuildSpec> read_spec(schema::CompileJob::Reader message);

}  // namespace stoker::compile
