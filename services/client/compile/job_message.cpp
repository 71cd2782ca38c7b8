#include "services/client/compile/job_message.h"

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
  return fail(Code::kInvalidArgument, "a job has a digest of {} bytes", data.size());
}

}  // namespace

void write_job(const Job& job, schema::CompileJob::Builder message) {
  message.setToolchainKind(job.toolchain.kind);
  message.setToolchainDigest(rpc::data(job.toolchain.digest.bytes));
  message.setToolchainProgram(job.toolchain.program);
  message.setToolchainSearchPath(job.toolchain.search_path);
  write_words(job.flags, message.initFlags(count(job.flags)));
  write_words(job.forced_includes, message.initForcedIncludes(count(job.forced_includes)));
  write_words(job.link_arguments, message.initLinkArguments(count(job.link_arguments)));
  message.setSourcePath(job.source_path);
  message.setSourceText(rpc::data(job.source_text));
  message.setSourceDirectory(job.source_directory);
  message.setWorkingDirectory(job.working_directory);
  message.setHeaders(rpc::data(job.headers.bytes));
  message.setLibraries(rpc::data(job.libraries.bytes));
}

Result<Job> read_job(schema::CompileJob::Reader message) {
  Job job;
  job.toolchain.kind = rpc::view(message.getToolchainKind());
  STOKER_ASSIGN(job.toolchain.digest, read_digest(message.getToolchainDigest()));
  job.toolchain.program = rpc::view(message.getToolchainProgram());
  job.toolchain.search_path = rpc::view(message.getToolchainSearchPath());
  job.flags = read_words(message.getFlags());
  job.forced_includes = read_words(message.getForcedIncludes());
  job.link_arguments = read_words(message.getLinkArguments());
  job.source_path = rpc::view(message.getSourcePath());
  job.source_text = rpc::view(message.getSourceText());
  job.source_directory = rpc::view(message.getSourceDirectory());
  job.working_directory = rpc::view(message.getWorkingDirectory());
  STOKER_ASSIGN(job.headers, read_digest(message.getHeaders()));
  STOKER_ASSIGN(job.libraries, read_digest(message.getLibraries()));
  if (job.has_own_source() && job.source_path.rfind('/') != kSourceDirectory.size()) {
    return fail(Code::kInvalidArgument, "a job's source must be directly in {}", kSourceDirectory);
  }
  return job;
}

}  // namespace stoker::compile
