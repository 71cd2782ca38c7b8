// What goes into a build, and what comes out.
#include <elf.h>
#include <zstd.h>

#include <algorithm>

#include "compile_worker/queue/input_store.h"
#include "compile_worker/toolchains/precompiled_headers.h"
#include "services/client/compile/cxx_command.h"
#include "services/client/compile/directives.h"
#include "services/client/compile/linker_view.h"
#include "services/client/device/elf_symbol.h"
#include "services/client/device/signature.h"
#include "services/client/device/signature_probe.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/depfile.h"
#include "services/contracts/compile/record.h"
#include "services/contracts/compile/string_list.h"
#include "stoker/compiler.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using namespace compile;

/// One argument to a line.
bool command_line(std::string_view input) {
  const auto lines = split(input, '\n');
  const std::vector<std::string> arguments(lines.begin(), lines.end());
  const auto command = parse_cxx_command(arguments);
  if (command) {
    expect(!command->output.empty() && command->output != "-", "a command writes a file");
    expect(command->links || !command->source.empty(), "a command has something to do");
    expect(std::ranges::all_of(command->flags, [](auto& flag) { return flag.starts_with('-'); }),
           "no flag names an input");
  }
  return command && !is_query(arguments);
}

bool depfile(std::string_view input) {
  const std::vector<std::string> files = parse_depfile(input);
  // Make has no way to write a name that ends in a backslash.
  if (std::ranges::none_of(files, [](const std::string& file) { return file.ends_with('\\'); })) {
    expect(parse_depfile(format_depfile({"x.o"}, files, false)) == files, "a rule reads back");
  }
  return files.size() > 1;
}

bool source(std::string_view input) {
  const Preamble preamble = split_preamble(input);
  expect(std::ranges::count(preamble.rest, '\n') == std::ranges::count(input, '\n'),
         "a source keeps its line numbers without its preamble");
  return !scan_directives(input).headers.empty();
}

bool diagnostics(std::string_view input) {
  const std::vector<Diagnostic> found = parse_diagnostics(input);
  expect(found.size() <= split(input, '\n').size(), "a line holds at most one message");
  const Error error = agent::without_probe({Code::kCompileError, std::string(input)}, "scale");
  expect(error.code == Code::kCompileError, "a compile error stays one");
  return !found.empty();
}

bool job_manifest(std::string_view input) {
  const auto manifest = unpack_manifest(input);
  if (!manifest) {
    return false;
  }
  expect(must(unpack_manifest(pack_manifest(*manifest))) == *manifest, "a manifest reads back");
  for (const auto& [name, digest] : *manifest) {
    expect((Path("/tree") / name.c_str()).lexically_normal().native().starts_with("/tree/"),
           "a path stays in its tree");
  }
  expect(cache_key_of({}, *manifest, *manifest).fields.size() >= manifest->size(),
         "a key has fields");
  InputStore store(fresh_folder("inputs"), mebibytes(1));
  must(store.add(input));
  must(store.add(""));
  std::vector<Digest> missing;
  const auto tree = store.tree(Digest::of(input), missing);
  expect(!tree || (*tree ? (*tree)->is_complete() : !missing.empty()),
         "a tree is whole or awaited");
  return tree && *tree;
}

std::string job_manifest_seed() {
  const Digest empty = Digest::of("");
  return pack_manifest({{"a/usr/include/x.h", empty}, {"r/_/_/y.h", empty}, {"r/z/", {}}});
}

bool product(std::string_view input) {
  const auto read = unpack_product(input);
  expect(!read || pack_product(must(unpack_product(pack_product(*read)))) == pack_product(*read),
         "a product reads back");
  return read.ok();
}

std::string product_seed() { return pack_product({"code", "log", 12ms, {{"f<int>", "_Z1fIiE"}}}); }

/// The input is what the digest covers: a zstd frame, or what goes in one.
bool kernel_bundle(std::string_view input) {
  std::string frame(input);
  if (input.starts_with("stoker")) {
    frame.resize(ZSTD_compressBound(input.size()));
    frame.resize(ZSTD_compress(frame.data(), frame.size(), input.data(), input.size(), 1));
  }
  const std::string bundle =
      pack_record("bundle 1", {{std::string(text_of(Digest::of(frame).bytes)), frame}});
  const auto image = select_image(bundle, 90, 13000);
  expect(!image || select_image(bundle, 90, 14000).ok(), "a newer driver runs it too");
  return image.ok();
}

std::string kernel_bundle_seed() {
  return pack_record("images 1",
                     {{"12080", "compute_80", "ptx", "sm_90a", "cubin", "sm_100f", ""}});
}

bool signature(std::string_view input) {
  const auto parameters = agent::parse_signature(input);
  if (!parameters) {
    return false;
  }
  for (const Parameter& parameter : *parameters) {
    const Parameter again = must(agent::parse_signature(agent::describe(parameter))).at(0);
    expect(again.kind == parameter.kind && again.dtype == parameter.dtype, "a type reads back");
  }
  return !parameters->empty();
}

bool elf(std::string_view input) {
  expect(agent::without_unique_symbols(std::string(input)).size() == input.size(),
         "weakening symbols moves nothing");
  const Path file = scratch() / "library.so";
  write_file(file, input);
  DebugFolders folders;
  const bool linkable = linker_view({file, kFoldersOfAnObject}, folders).ok();
  const auto parameters = agent::read_signature(input, "scale");
  if (!parameters) {
    return false;
  }
  for (const Parameter& parameter : *parameters) {
    expect(!agent::describe(parameter).empty(), "a parameter can be shown");
  }
  return linkable;
}

/// A shared object whose one symbol describes `void(float*, int)`.
std::string elf_seed() {
  struct Library {
    Elf64_Ehdr header{.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64},
                      .e_type = ET_DYN,
                      .e_shoff = offsetof(Library, sections),
                      .e_shentsize = sizeof(Elf64_Shdr),
                      .e_shnum = 4,
                      .e_shstrndx = 1};
    std::array<char, 20> names{"\0stoker_signature"};
    std::array<uint8_t, 12> words{1, 0, 0, 0, 1, 2, 32, 0, 0, 0, 32, 0};
    Elf64_Sym symbol{.st_name = 1,
                     .st_info = ELF64_ST_INFO(STB_GNU_UNIQUE, STT_OBJECT),
                     .st_shndx = 2,
                     .st_size = sizeof words};
    std::array<Elf64_Shdr, 4> sections{
        {{},
         {.sh_type = SHT_STRTAB, .sh_offset = offsetof(Library, names), .sh_size = sizeof names},
         {.sh_type = SHT_PROGBITS, .sh_offset = offsetof(Library, words), .sh_size = sizeof words},
         {.sh_type = SHT_DYNSYM,
          .sh_offset = offsetof(Library, symbol),
          .sh_size = sizeof symbol,
          .sh_link = 1}}};
  };
  const Library library;
  return std::string(text_of(std::as_bytes(std::span(&library, 1))));
}

}  // namespace

std::vector<Target> compile_targets() {
  return {{"command-line", command_line},
          {"depfile", depfile},
          {"source", source},
          {"diagnostics", diagnostics},
          {"job-manifest", job_manifest, job_manifest_seed},
          {"product", product, product_seed},
          {"kernel-bundle", kernel_bundle, kernel_bundle_seed},
          {"signature", signature},
          {"elf", elf, elf_seed}};
}

}  // namespace stoker::fuzz
