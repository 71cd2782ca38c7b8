// Modules, functions and launches.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <sstream>
#include <utility>

#include "tests/cpp/device_agent/cuda/double/driver.h"

namespace stoker::cuda {

struct OpaqueModule {
  OpaqueContext* context;
  std::map<std::string, OpaqueFunction*> functions{};
};

namespace {

using Functions = std::map<std::string, OpaqueFunction>;

template <class Value>
Value read(const char* at) {
  Value value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

/// The number after `label`, or 0.
int number_after(std::string_view text, std::string_view label) {
  const std::size_t at = text.find(label);
  return at == std::string_view::npos ? 0
                                      : std::stoi(std::string(text.substr(at + label.size(), 8)));
}

int toolkit_major(std::string_view image) { return number_after(image, "tools, release "); }

/// A section .nv.info.NAME is records of a format, an attribute, and a value or a size and bytes.
void read_attributes(std::string_view info, OpaqueFunction& function) {
  constexpr char kSized = 4;
  constexpr char kMaxThreads = 0x05;
  constexpr char kParameter = 0x17;
  while (!info.empty()) {
    const char* value = info.data() + 4;
    if (info[1] == kParameter) {
      const std::size_t index = read<uint16_t>(value + 4);
      function.sizes.resize(std::max(function.sizes.size(), index + 1));
      function.sizes[index] = read<uint32_t>(value + 8) >> 18U;
    } else if (info[1] == kMaxThreads) {
      function.max_threads = read<int>(value) * read<int>(value + 4) * read<int>(value + 8);
    }
    info.remove_prefix(4 + (info[0] == kSized ? read<uint16_t>(info.data() + 2) : 0));
  }
}

Outcome read_cubin(const char* image, int capability, Functions& functions) {
  const auto header = read<Elf64_Ehdr>(image);
  const auto section = [&](std::size_t i) {
    return read<Elf64_Shdr>(image + header.e_shoff + i * sizeof(Elf64_Shdr));
  };
  if (header.e_machine != EM_CUDA ||
      toolkit_major({image, header.e_shoff}) > driver_version() / 1000) {
    return Outcome::kInvalidImage;
  }
  const int built_for =
      static_cast<uint8_t>(header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8U : 0U));
  if (built_for > capability || built_for / 10 != capability / 10) {
    return Outcome::kNoBinaryForGpu;
  }
  for (std::size_t i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr part = section(i);
    const std::string name = image + section(header.e_shstrndx).sh_offset + part.sh_name;
    if (name.starts_with(".nv.info.")) {
      read_attributes({image + part.sh_offset, part.sh_size}, functions[name.substr(9)]);
    } else if (name.starts_with(".nv.shared.") && !name.starts_with(".nv.shared.reserved.")) {
      const int reserved = built_for >= 90 ? 1024 : 0;
      functions[name.substr(11)].static_shared =
          std::max(static_cast<int>(part.sh_size) - reserved, 0);
    }
  }
  return Outcome::kSuccess;
}

Outcome read_ptx(std::string_view text, int capability, Functions& functions) {
  const int built_for = number_after(text, ".target sm_");
  if (built_for == 0) {
    return Outcome::kInvalidImage;
  }
  if (toolkit_major(text) > driver_version() / 1000) {
    return Outcome::kUnsupportedPtxVersion;
  }
  for (std::size_t at = 0; (at = text.find(".entry ", at)) != std::string_view::npos; ++at) {
    const std::size_t open = text.find('(', at);
    OpaqueFunction& function = functions[std::string(text.substr(at + 7, open - at - 7))];
    std::istringstream list(std::string(text.substr(open + 1, text.find(')', open) - open - 1)));
    for (std::string word; list >> word;) {
      if (word != ".param" || !(list >> word)) {
        continue;
      }
      if (word == ".align") {  // A struct is an array of bytes, as in ".align 8 .b8 name[24]".
        list.ignore(std::numeric_limits<std::streamsize>::max(), '[') >>
            function.sizes.emplace_back();
      } else {
        function.sizes.push_back(std::stoul(word.substr(2)) / 8);
      }
    }
  }
  return built_for <= capability ? Outcome::kSuccess : Outcome::kNoBinaryForGpu;
}

bool within(const std::array<unsigned, 3>& extents, const std::array<unsigned, 3>& most) {
  return std::ranges::equal(extents, most, [](unsigned a, unsigned b) { return a >= 1 && a <= b; });
}

}  // namespace

Outcome prepare_launch(const Call& call, const KernelNode& node, Work& work) {
  const OpaqueFunction& function = Handles<OpaqueFunction>::at(node.function);
  require(function.context == &call.context(), "a function must be the current context's");
  require(function.loaded, "a function's lazy load may wait for the other streams");
  require(node.extra == nullptr && node.library_kernel == nullptr && node.context == nullptr,
          "the double takes arguments only one by one");
  if (!within(node.grid, kMaxGrid) || !within(node.block, kMaxBlock) ||
      std::cmp_greater(node.block[0] * node.block[1] * node.block[2], function.max_threads) ||
      std::cmp_greater(node.shared_bytes, function.max_dynamic_shared)) {
    return Outcome::kInvalidValue;
  }
  const Twin* twin = find_twin(function.name);
  require(twin != nullptr && twin->sizes == function.sizes,
          "the double runs only kernels whose twin has the same parameters");
  std::vector<uint64_t> arguments;
  for (std::size_t i = 0; i < function.sizes.size(); ++i) {
    const std::size_t first = arguments.size();
    arguments.resize(first + (function.sizes[i] + 7) / 8);
    std::memcpy(&arguments[first], node.parameters[i], function.sizes[i]);
  }
  work = {[=] { return run_twin(*twin, node, arguments); }, {arguments.begin(), arguments.end()}};
  return Outcome::kSuccess;
}

Outcome cuModuleLoadDataEx(ModuleHandle* handle, const void* image, unsigned count,
                           JitOption* options, void** values) {
  Call call;
  OpaqueContext& context = call.context();
  require(
      count == 2 && options[0] == JitOption::kErrorLog && options[1] == JitOption::kErrorLogSize,
      "the double knows only the options of the error log");
  std::memset(values[0], 0, reinterpret_cast<std::size_t>(values[1]));
  if (const Outcome idle = synchronize(call, context); idle != Outcome::kSuccess) {
    return idle;
  }
  const auto* bytes = static_cast<const char*>(image);
  const int capability = kCapabilities.at(context.gpu);
  Functions functions;
  const Outcome outcome = std::strncmp(bytes, ELFMAG, SELFMAG) == 0
                              ? read_cubin(bytes, capability, functions)
                              : read_ptx(bytes, capability, functions);
  if (outcome != Outcome::kSuccess) {
    return outcome;
  }
  *handle = Handles<OpaqueModule>::make({&context});
  for (auto& [name, function] : functions) {
    function.context = &context;
    function.name = name;
    function.max_dynamic_shared = kDefaultSharedBytes - function.static_shared;
    (*handle)->functions[name] = Handles<OpaqueFunction>::make(function);
  }
  return Outcome::kSuccess;
}

Outcome cuModuleUnload(ModuleHandle handle) {
  Call call;
  const OpaqueModule& module = Handles<OpaqueModule>::at(handle);
  require(module.context == &call.context(), "a module is unloaded from the current context");
  const Outcome idle = synchronize(call, call.context());
  for (const auto& [name, function] : module.functions) {
    require(function->nodes == 0, "a module outlives the graphs that use it");
    Handles<OpaqueFunction>::destroy(function);
  }
  Handles<OpaqueModule>::destroy(handle);
  return idle;
}

Outcome cuModuleGetFunction(FunctionHandle* function, ModuleHandle handle, const char* name) {
  const Call call;
  const OpaqueModule& module = Handles<OpaqueModule>::at(handle);
  require(module.context == &call.context(), "a module must be the current context's");
  if (!module.functions.contains(name)) {
    return Outcome::kNotFound;
  }
  *function = module.functions.at(name);
  return Outcome::kSuccess;
}

Outcome cuFuncLoad(FunctionHandle function) {
  const Call call;
  Handles<OpaqueFunction>::at(function).loaded = true;
  return Outcome::kSuccess;
}

Outcome cuFuncGetParamInfo(FunctionHandle function, std::size_t index, std::size_t* offset,
                           std::size_t* size) {
  const Call call;
  const std::vector<std::size_t>& sizes = Handles<OpaqueFunction>::at(function).sizes;
  if (index >= sizes.size()) {
    return Outcome::kInvalidValue;
  }
  *offset = *size = 0;
  for (std::size_t i = 0; i <= index; ++i) {
    *offset = (*offset + *size + sizes[i] - 1) / sizes[i] * sizes[i];
    *size = sizes[i];
  }
  return Outcome::kSuccess;
}

Outcome cuFuncGetAttribute(int* value, FunctionAttribute attribute, FunctionHandle handle) {
  const Call call;
  const OpaqueFunction& function = Handles<OpaqueFunction>::at(handle);
  *value = attribute == FunctionAttribute::kMaxBlockThreads     ? function.max_threads
           : attribute == FunctionAttribute::kStaticSharedBytes ? function.static_shared
                                                                : function.max_dynamic_shared;
  return Outcome::kSuccess;
}

Outcome cuFuncSetAttribute(FunctionHandle handle, FunctionAttribute attribute, int value) {
  const Call call;
  OpaqueFunction& function = Handles<OpaqueFunction>::at(handle);
  require(attribute == FunctionAttribute::kMaxDynamicSharedBytes && value >= 0 &&
              value + function.static_shared <= kOptInSharedBytes,
          "static and dynamic shared memory together fit the device");
  function.max_dynamic_shared = value;
  return Outcome::kSuccess;
}

Outcome cuLaunchKernel(FunctionHandle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                       StreamHandle stream, void** parameters, void** extra) {
  const Call call;
  const KernelNode node{
      function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, parameters,
      extra};
  flush_prints();
  Work work;
  const Outcome prepared = prepare_launch(call, node, work);
  return prepared == Outcome::kSuccess ? enqueue(call.stream(stream), std::move(work)) : prepared;
}

}  // namespace stoker::cuda
