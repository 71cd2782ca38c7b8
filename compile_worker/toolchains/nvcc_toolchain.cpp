#include "compile_worker/toolchains/nvcc_toolchain.h"

#include <algorithm>

#include "compile_worker/toolchains/gcc_arguments.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

constexpr const char* kHostFlagsFile = "stoker.flags";
constexpr const char* kHeadersRead = "stoker.headers.d";

std::vector<std::string> host_flags_of(const BuildSpec& spec) {
  return {spec.flags.begin(), std::ranges::find(spec.flags, kEndOfHostFlags)};
}

/// nvcc splits the host compiler's flags at commas and hands them to a shell, so they go in a file.
std::string response_file(const std::vector<std::string>& flags) {
  std::string text;
  for (const std::string& flag : flags) {
    for (const char c : flag) {
      text += {'\\', c};
    }
    text += '\n';
  }
  return text;
}

/// Replaces the place in the workspace that ends a flag, if one does, by the requester's path.
std::string with_real_path(const std::string& flag) {
  const std::size_t at = flag.find(fmt::format("{}/", kHeaderDirectory));
  if (at == std::string::npos) {
    return flag;
  }
  const std::string path = requester_path(flag.substr(at + kHeaderDirectory.size() + 1));
  return flag.substr(0, at) + (path.empty() ? "." : path);
}

/// Puts the tree's files under `root`, each where the requester has it.
Status lay_out_in_place(const InputTree& tree, const Path& working_directory, const Path& root) {
  FileSystem& files = local_file_system();
  for (const auto& [place, digest] : tree.manifest) {
    const Path real = (working_directory / requester_path(place)).lexically_normal();
    if (real.native().starts_with("/job/")) {
      return fail(Code::kUnsupported, "the sandbox has its own folder at {}", real);
    }
    const Path path = root / real.relative_path();
    STOKER_TRY(files.make_directories(path.parent_path()));
    // A file is listed twice if both a relative and an absolute path lead to it.
    if (!place.ends_with('/') && FileStamp::of(path).mode == 0) {
      STOKER_TRY(files.link(tree.directory.path() / place, path));
    }
  }
  return {};
}

Status add_link(const Workspace& workspace, std::string_view name, const std::string& target) {
  std::error_code error;
  std::filesystem::create_directory_symlink(target, workspace.directory().path() / name, error);
  return error ? Status(system_error(error.value(), "cannot link to " + target)) : Status();
}

}  // namespace

Result<Product> NvccToolchain::build(const ReadyBuild& ready, const BuildLimits& limits,
                                     const std::stop_token& stop) {
  return ready.spec.working_directory.starts_with('/') ? build_in_place(ready, limits, stop)
                                                       : build_anywhere(ready, limits, stop);
}

Result<Product> NvccToolchain::build_anywhere(const ReadyBuild& ready, const BuildLimits& limits,
                                              const std::stop_token& stop) const {
  const BuildSpec& spec = ready.spec;
  STOKER_ASSIGN(Workspace workspace, open_workspace());
  // nvcc exports the names in an unnamed namespace, and keeps those of different files apart by a
  // hash of the source's path, with links resolved. So that path must differ from build to build.
  const std::string unique = "stoker." + Digest::of(ready.cache_key.name).hex();
  workspace.show(unique + ".in", ready.headers->directory.path());
  STOKER_TRY(add_link(workspace, kHeaderDirectory, unique + ".in"));
  if (spec.has_inline_source()) {
    STOKER_TRY(
        workspace.directory().write(unique / Path(spec.source_path).filename(), spec.source_text));
    STOKER_TRY(add_link(workspace, kSourceDirectory, unique));
  }
  std::vector<std::string> host_flags = host_flags_of(spec);
  append(host_flags, path_maps(spec, workspace));
  std::vector<std::string> inputs = forced_includes(spec);
  append(inputs, {spec.source_path, "-o", "output"});
  if (workspace.is_confined()) {
    return run_nvcc(spec, workspace, std::move(host_flags), inputs, limits, stop);
  }

  // With no sandbox, nvcc can see the toolkit's own headers, and the assembler any file.
  host_flags.emplace_back(kListAssemblerInputs);
  append(inputs, {"-MD", "-MF", kHeadersRead});
  STOKER_TRY(workspace.directory().write(kAssemblerInputs, ""));
  STOKER_ASSIGN(Product product,
                run_nvcc(spec, workspace, std::move(host_flags), inputs, limits, stop));
  STOKER_TRY(check_files_read(workspace, kHeadersRead));
  STOKER_TRY(check_files_read(workspace, kAssemblerInputs));
  return product;
}

Result<Product> NvccToolchain::build_in_place(const ReadyBuild& ready, const BuildLimits& limits,
                                              const std::stop_token& stop) const {
  const BuildSpec& spec = ready.spec;
  const Path directory = Path(spec.working_directory).lexically_normal();
  STOKER_ASSIGN(Workspace workspace, open_workspace());
  STOKER_ASSIGN(const TemporaryDirectory root, workspace.make_own_root(directory));
  STOKER_TRY(lay_out_in_place(*ready.headers, directory, root.path()));
  std::vector<std::string> host_flags = host_flags_of(spec);
  std::vector<std::string> inputs = forced_includes(spec);
  inputs.push_back(spec.source_path);
  for (auto* words : {&host_flags, &inputs}) {
    std::ranges::transform(*words, words->begin(), with_real_path);
  }
  append(inputs, {"-o", workspace.inner_directory() / "output"});
  return run_nvcc(spec, workspace, std::move(host_flags), inputs, limits, stop);
}

Result<Product> NvccToolchain::run_nvcc(const BuildSpec& spec, const Workspace& workspace,
                                        std::vector<std::string> host_flags,
                                        const std::vector<std::string>& inputs,
                                        const BuildLimits& limits,
                                        const std::stop_token& stop) const {
  append(host_flags, forbid_time_macro("__TIMESTAMP__"));
  STOKER_TRY(workspace.directory().write(kHostFlagsFile, response_file(host_flags)));
  const Path flags_file = spec.working_directory.empty()
                              ? Path(kHostFlagsFile)
                              : workspace.inner_directory() / kHostFlagsFile;
  std::vector<std::string> arguments{installation().driver, "-ccbin",
                                     installation().name.components.at(0),
                                     fmt::format("-Xcompiler=@{}", flags_file)};
  if (const auto end = std::ranges::find(spec.flags, kEndOfHostFlags); end != spec.flags.end()) {
    arguments.insert(arguments.end(), end + 1, spec.flags.end());
  }
  append(arguments, {"-x", "cu"});
  append(arguments, inputs);
  Product product;
  STOKER_ASSIGN(product.log, workspace.run(arguments, limits, stop));
  STOKER_ASSIGN(product.bytes, workspace.read_only_output());
  return product;
}

}  // namespace stoker::compile
