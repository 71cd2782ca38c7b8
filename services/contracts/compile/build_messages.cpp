#include "services/contracts/compile/build_messages.h"

#include "services/rpc/message.h"

namespace stoker::compile {
namespace {

unsigned count(const std::vector<std::string>& words) {
  return static_cast<unsigned>(words.size());
}

void write_words(const std::vector<std::string>& words, capnp::List<capnp::Text>::Builder list) {
  for (unsigned i = 0; i < list.size(); ++i) {
    list.set(i, words[i]);
  }
}

std::vector<std::string> read_words(capnp::List<capnp::Text>::Reader list) {
  std::vector<std::string> words;
  for (const auto word : list) {
    words.emplace_back(rpc::view(word));
  }
  return words;
}

Result<Digest> read_digest(capnp::Data::Reader data) {
  if (const auto digest = Digest::from_bytes(bytes_of(rpc::view(data)))) {
    return *digest;
  }
  return fail(Code::kInvalidArgument, "a message has a digest of {} bytes", data.size());
}

}  // namespace

Result<std::vector<Digest>> read_digests(capnp::List<capnp::Data>::Reader list) {
  std::vector<Digest> digests;
  for (const auto data : list) {
    STOKER_ASSIGN(digests.emplace_back(), read_digest(data));
  }
  return digests;
}

void write_digests(const std::vector<Digest>& digests, capnp::List<capnp::Data>::Builder list) {
  for (unsigned i = 0; i < list.size(); ++i) {
    list.set(i, rpc::data(digests[i].bytes));
  }
}

void write_toolchain(const ToolchainName& name, schema::CompileToolchain::Builder message) {
  message.setKind(name.kind);
  message.setDigest(rpc::data(name.digest.bytes));
  message.setProgram(name.program);
  message.setSearchPath(name.search_path);
  write_words(name.components, message.initComponents(count(name.components)));
}

Result<ToolchainName> read_toolchain(schema::CompileToolchain::Reader message) {
  STOKER_ASSIGN(const Digest digest, read_digest(message.getDigest()));
  return ToolchainName{.kind = std::string(rpc::view(message.getKind())),
                       .digest = digest,
                       .program = std::string(rpc::view(message.getProgram())),
                       .search_path = std::string(rpc::view(message.getSearchPath())),
                       .components = read_words(message.getComponents())};
}

void write_job(const Job& job, schema::CompileJob::Builder message) {
  write_toolchain(job.toolchain, message.initToolchain());
  write_words(job.flags, message.initFlags(count(job.flags)));
  write_words(job.forced_includes, message.initForcedIncludes(count(job.forced_includes)));
  write_words(job.link_arguments, message.initLinkArguments(count(job.link_arguments)));
  message.setSourcePath(job.source_path);
  message.setSourceText(rpc::data(job.source_text));
  message.setSourceDirectory(job.source_directory);
  message.setWorkingDirectory(job.working_directory);
  message.setHeaders(rpc::data(job.headers.bytes));
  message.setLibraries(rpc::data(job.libraries.bytes));
  message.setHeadersOnly(job.headers_only);
}

Result<Job> read_job(schema::CompileJob::Reader message) {
  Job job;
  STOKER_ASSIGN(job.toolchain, read_toolchain(message.getToolchain()));
  job.flags = read_words(message.getFlags());
  job.forced_includes = read_words(message.getForcedIncludes());
  job.link_arguments = read_words(message.getLinkArguments());
  job.source_path = rpc::view(message.getSourcePath());
  job.source_text = rpc::view(message.getSourceText());
  job.source_directory = rpc::view(message.getSourceDirectory());
  job.working_directory = rpc::view(message.getWorkingDirectory());
  STOKER_ASSIGN(job.headers, read_digest(message.getHeaders()));
  STOKER_ASSIGN(job.libraries, read_digest(message.getLibraries()));
  job.headers_only = message.getHeadersOnly();
  if (job.has_own_source() && job.source_path.rfind('/') != kSourceDirectory.size()) {
    return fail(Code::kInvalidArgument, "a job's source must be directly in {}", kSourceDirectory);
  }
  return job;
}

}  // namespace stoker::compile
