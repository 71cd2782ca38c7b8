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

void write_contents(const std::vector<std::string>& contents,
                    capnp::List<capnp::Data>::Builder list) {
  for (unsigned i = 0; i < list.size(); ++i) {
    list.set(i, rpc::data(contents[i]));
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

void write_spec(const BuildSpec& spec, schema::CompileJob::Builder message) {
  write_toolchain(spec.toolchain, message.initToolchain());
  write_words(spec.flags, message.initFlags(count(spec.flags)));
  write_words(spec.forced_includes, message.initForcedIncludes(count(spec.forced_includes)));
  write_words(spec.link_arguments, message.initLinkArguments(count(spec.link_arguments)));
  message.setSourcePath(spec.source_path);
  message.setSourceText(rpc::data(spec.source_text));
  message.setSourceDirectory(spec.source_directory);
  message.setWorkingDirectory(spec.working_directory);
  message.setHeaders(rpc::data(spec.headers.bytes));
  message.setLibraries(rpc::data(spec.libraries.bytes));
  message.setHeadersOnly(spec.headers_only);
  message.setIsC(spec.is_c);
  message.setMovedFolders(spec.moved_folders);
}

Result<BuildSpec> read_spec(schema::CompileJob::Reader message) {
  BuildSpec spec;
  STOKER_ASSIGN(spec.toolchain, read_toolchain(message.getToolchain()));
  spec.flags = read_words(message.getFlags());
  spec.forced_includes = read_words(message.getForcedIncludes());
  spec.link_arguments = read_words(message.getLinkArguments());
  spec.source_path = rpc::view(message.getSourcePath());
  spec.source_text = rpc::view(message.getSourceText());
  spec.source_directory = rpc::view(message.getSourceDirectory());
  spec.working_directory = rpc::view(message.getWorkingDirectory());
  STOKER_ASSIGN(spec.headers, read_digest(message.getHeaders()));
  STOKER_ASSIGN(spec.libraries, read_digest(message.getLibraries()));
  spec.headers_only = message.getHeadersOnly();
  spec.is_c = message.getIsC();
  spec.moved_folders = message.getMovedFolders();
  if (spec.has_inline_source() && spec.source_path.rfind('/') != kSourceDirectory.size()) {
    return fail(Code::kInvalidArgument, "a build's source must be directly in {}",
                kSourceDirectory);
  }
  return spec;
}

}  // namespace stoker::compile
