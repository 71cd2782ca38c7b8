#include "reflection.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "failure.h"

namespace stoker::vulkan {
namespace {

/// Stands for the member index of a decoration that applies to a whole id.
constexpr uint32_t kWhole = ~0U;
constexpr int kDeepestType = 16;
constexpr uint32_t kHighestBinding = 1023;
/// Computed sizes are capped at this, so that multiplying them cannot overflow.
constexpr uint64_t kHuge = uint64_t{1} << 31;

/// The declarations of a module, by id.
class Declarations {
 public:
  explicit Declarations(std::span<const Instruction> instructions) {
    for (const Instruction& each : instructions) {
      if (each.op >= spv::OpTypeVoid && each.op <= spv::OpTypeFunction) {
        sizes_[each[0]] = measure(each);
        definitions_.emplace(each[0], each);
      } else if (each.op >= spv::OpConstantTrue && each.op <= spv::OpSpecConstantOp) {
        definitions_.emplace(each[1], each);
      } else if (each.op == spv::OpDecorate) {
        const Decorated what{each[0], kWhole, each[1]};
        decorations_[what] = each.operands.back();
      } else if (each.op == spv::OpMemberDecorate) {
        const Decorated what{each[0], each[1], each[2]};
        decorations_[what] = each.operands.back();
      }
    }
  }

  const Instruction& operator[](uint32_t id) const {
    const auto found = definitions_.find(id);
    if (found == definitions_.end()) {
      refuse("the SPIR-V is damaged, or has a type that is not for compute shaders: id ", id);
    }
    return found->second;
  }

  std::optional<uint32_t> decoration(uint32_t id, spv::Decoration which,
                                     uint32_t member = kWhole) const {
    const auto found = decorations_.find({id, member, which});
    return found != decorations_.end() ? std::optional(found->second) : std::nullopt;
  }

  /// Returns a constant's value, or a specialization constant's default. Returns 0 for one that
  /// would have to be computed.
  uint32_t constant(uint32_t id) const {
    const Instruction& value = (*this)[id];
    return value.op == spv::OpConstant || value.op == spv::OpSpecConstant ? value[2] : 0;
  }

  /// Returns a type's size in bytes, without padding.
  uint64_t size_of(uint32_t type) const {
    const auto found = sizes_.find(type);
    return found != sizes_.end() ? found->second : 0;
  }

 private:
  /// An id, the index of its member or `kWhole`, and a kind of decoration.
  using Decorated = std::tuple<uint32_t, uint32_t, uint32_t>;

  uint64_t measure(const Instruction& type) const {
    uint64_t bytes = 0;
    if (type.op == spv::OpTypeInt || type.op == spv::OpTypeFloat) {
      bytes = type[1] / 8;
    } else if (type.op == spv::OpTypeVector || type.op == spv::OpTypeMatrix) {
      bytes = size_of(type[1]) * type[2];
    } else if (type.op == spv::OpTypeArray) {
      bytes = size_of(type[1]) * constant(type[2]);
    } else if (type.op == spv::OpTypeStruct) {
      for (std::size_t i = 1; i < type.operands.size(); ++i) {
        bytes += size_of(type[i]);
      }
    }
    return std::min(bytes, kHuge);
  }

  std::map<uint32_t, Instruction> definitions_;
  std::map<uint32_t, uint64_t> sizes_;
  std::map<Decorated, uint32_t> decorations_;
};

/// Returns a name such as "float32", or an empty string if the type is not a scalar.
std::string scalar_name(const Instruction& type) {
  if (type.op != spv::OpTypeInt && type.op != spv::OpTypeFloat) {
    return "";
  }
  const uint32_t bits = type[1];
  const bool is_float = type.op == spv::OpTypeFloat;
  if (bits != 16 && bits != 32 && bits != 64 && (bits != 8 || is_float)) {
    refuse("the SPIR-V has a number of ", bits, " bits");
  }
  const char* const integer = !is_float && type[2] != 0 ? "int" : "uint";
  return (is_float ? "float" : integer) + std::to_string(bits);
}

std::string pointer_name(const std::string& element, bool read_only) {
  return (read_only ? "const " : "") + element + '*';
}

class Reflector {
 public:
  explicit Reflector(std::span<const uint32_t> words)
      : instructions_(instructions_of(words)), declared_(instructions_) {}

  Reflection run(std::string_view name) && {
    find_entry(name);
    for (const Instruction& each : instructions_) {
      if (each.op == spv::OpCapability) {
        found_.capabilities.push_back(static_cast<spv::Capability>(each[0] & spv::CapabilityMax));
      } else if (each.op == spv::OpVariable) {
        add_variable(each);
      }
    }
    for (const Instruction& each : instructions_) {
      if (each.op == spv::OpArrayLength) {
        note_length_read(each[2]);
      }
    }
    for (const auto& [number, binding] : bindings_) {
      found_.bindings.push_back(binding);
    }
    check_count();
    find_block();
    return std::move(found_);
  }

 private:
  void find_entry(std::string_view name) {
    std::string names;
    for (const Instruction& each : instructions_) {
      if (each.op != spv::OpEntryPoint || each[0] != spv::ExecutionModelGLCompute) {
        continue;
      }
      const std::string_view entry = each.text(2);
      names.append(names.empty() ? "" : ", ").append(entry);
      if (entry == name || (entry == "main" && found_.entry != name)) {
        found_.entry = entry;
        found_.function = each[1];
      }
    }
    if (names.empty()) {
      refuse("the SPIR-V has no compute shader");
    }
    if (found_.entry.empty()) {
      std::ranges::replace_if(names, [](char c) { return c < ' ' || c > '~'; }, '?');
      refuse("the SPIR-V has no such entry point; it has ", names);
    }
    std::set<uint32_t> defined;
    std::set<uint32_t> called{found_.function};
    bool ended = false;
    for (const Instruction& each : instructions_) {
      if (each.op == spv::OpFunction) {
        defined.insert(each[1]);
      } else if (each.op == spv::OpFunctionCall) {
        called.insert(each[2]);
      }
      ended = each.op == spv::OpFunctionEnd || (ended && each.op != spv::OpFunction);
    }
    if (!ended || !std::ranges::includes(defined, called)) {
      refuse("the SPIR-V is cut short");
    }
  }

  void find_block() {
    for (const Instruction& each : instructions_) {
      const bool is_mode = each.op == spv::OpExecutionMode || each.op == spv::OpExecutionModeId;
      if (is_mode && each[0] == found_.function && each[1] == spv::ExecutionModeLocalSize) {
        found_.block = {each[2], each[3], each[4]};
      } else if (is_mode && each[0] == found_.function &&
                 each[1] == spv::ExecutionModeLocalSizeId) {
        found_.block = constants_of(each);
      } else if (each.op == spv::OpDecorate && each[1] == spv::DecorationBuiltIn &&
                 each[2] == spv::BuiltInWorkgroupSize) {
        // This decoration overrides the execution mode, and always comes after it in a module.
        found_.block = constants_of(declared_[each[0]]);
      }
    }
    if (std::ranges::count(found_.block, 0U) != 0) {
      refuse("the shader's local size is not a constant above zero");
    }
  }

  std::array<uint32_t, 3> constants_of(const Instruction& triple) const {
    return {declared_.constant(triple[2]), declared_.constant(triple[3]),
            declared_.constant(triple[4])};
  }

  void add_variable(const Instruction& variable) {
    const auto type = [&] { return declared_[variable[0]][2]; };
    switch (variable[2]) {
      case spv::StorageClassUniformConstant:
        refuse("the shader takes an image or a sampler; a tensor is a `buffer` block");
      case spv::StorageClassUniform:
        if (declared_.decoration(type(), spv::DecorationBlock)) {
          refuse("the shader has a uniform block; make it a push_constant, or a readonly buffer");
        }
        [[fallthrough]];  // Before SPIR-V 1.3, storage buffers were of this class too.
      case spv::StorageClassStorageBuffer:
        add_binding(variable[1], type());
        break;
      case spv::StorageClassPushConstant:
        if (!found_.constants.empty()) {
          refuse("the SPIR-V has several blocks of push constants; build one shader to a file");
        }
        add_constants(type(), 0, 0);
        break;
      case spv::StorageClassWorkgroup:
        found_.shared_bytes += declared_.size_of(type());
        break;
      default:
        break;
    }
  }

  void add_binding(uint32_t variable, uint32_t block) {
    const uint32_t number = declared_.decoration(variable, spv::DecorationBinding).value_or(kWhole);
    if (declared_.decoration(variable, spv::DecorationDescriptorSet) != 0U ||
        number > kHighestBinding) {
      refuse("each buffer must be in set 0, with a binding of at most ", kHighestBinding);
    }
    if (declared_[block].op != spv::OpTypeStruct) {
      refuse("binding ", number, " is an array of buffers; give each its own binding");
    }
    const Reflection::Binding added{
        number, element_of(block),
        declared_.decoration(variable, spv::DecorationNonWritable) || is_read_only(block)};
    // Blocks that share a binding are views of one tensor.
    Reflection::Binding& binding = bindings_.emplace(number, added).first->second;
    binding.element = binding.element == added.element ? added.element : "void";
    binding.read_only = binding.read_only && added.read_only;
    numbers_[variable] = number;
    check_count();
  }

  void note_length_read(uint32_t pointer) {
    const auto known = numbers_.find(pointer);
    for (auto& [number, binding] : bindings_) {
      binding.length_is_read =
          binding.length_is_read || known == numbers_.end() || known->second == number;
    }
  }

  void add_constants(uint32_t id, uint64_t offset, int depth) {
    const Instruction& type = declared_[id];
    const std::size_t before = found_.constants.size();
    if (depth > kDeepestType) {
      refuse("the push constants nest too deeply");
    }
    if (const std::string name = scalar_name(type); !name.empty() && name != "float16") {
      found_.constants.push_back({name, offset, type[1] / 8});
    } else if (type.op == spv::OpTypePointer) {
      found_.constants.push_back(
          {pointer_name(element_of(type[2]), is_read_only(type[2])), offset, sizeof(uint64_t)});
    } else if (type.op == spv::OpTypeVector || type.op == spv::OpTypeArray) {
      const uint32_t count = type.op == spv::OpTypeArray ? declared_.constant(type[2]) : type[2];
      const uint64_t stride =
          declared_.decoration(id, spv::DecorationArrayStride).value_or(declared_.size_of(type[1]));
      for (uint32_t i = 0; i < count; ++i) {
        add_constants(type[1], offset + (i * stride), depth + 1);
      }
    } else if (type.op == spv::OpTypeStruct) {
      for (uint32_t i = 0; i + 1 < type.operands.size(); ++i) {
        const uint32_t within = declared_.decoration(id, spv::DecorationOffset, i).value_or(kHuge);
        add_constants(type[i + 1], offset + within, depth + 1);
      }
    }
    if (found_.constants.size() == before) {
      refuse("the push constant at byte ", offset,
             " is not an integer, a float, a double or a buffer reference, nor a vector, array or "
             "struct of those; pass it in a buffer");
    }
    check_count();
  }

  void check_count() const {
    if (bindings_.size() + found_.constants.size() > kMaxParameters) {
      refuse("the shader has more than ", kMaxParameters,
             " parameters, counting each buffer and each number among its push constants");
    }
  }

  std::string element_of(uint32_t id) const {
    for (int depth = 0; depth < kDeepestType; ++depth) {
      const Instruction& type = declared_[id];
      if (std::string name = scalar_name(type); !name.empty()) {
        return name;
      }
      const bool is_of_one_type = type.op == spv::OpTypeVector || type.op == spv::OpTypeMatrix ||
                                  type.op == spv::OpTypeArray ||
                                  type.op == spv::OpTypeRuntimeArray ||
                                  (type.op == spv::OpTypeStruct && type.operands.size() == 2);
      if (!is_of_one_type) {
        break;
      }
      id = type[1];
    }
    return "void";
  }

  bool is_read_only(uint32_t block) const {
    const Instruction& type = declared_[block];
    for (uint32_t i = 0; i + 1 < type.operands.size(); ++i) {
      if (!declared_.decoration(block, spv::DecorationNonWritable, i)) {
        return false;
      }
    }
    return type.op == spv::OpTypeStruct;
  }

  const std::vector<Instruction> instructions_;
  const Declarations declared_;
  std::map<uint32_t, Reflection::Binding> bindings_;
  /// The binding number of each buffer variable, by the variable's id.
  std::map<uint32_t, uint32_t> numbers_;
  Reflection found_;
};

}  // namespace

uint64_t Reflection::push_bytes() const {
  uint64_t end = 0;
  for (const Constant& constant : constants) {
    end = std::max(end, constant.offset + constant.size);
  }
  return (end + 3) / 4 * 4;
}

std::string Reflection::signature() const {
  std::string text;
  for (const Binding& binding : bindings) {
    text.append(", ").append(pointer_name(binding.element, binding.read_only));
  }
  for (const Constant& constant : constants) {
    text.append(", ").append(constant.type);
  }
  return text.empty() ? "void" : text.substr(2);
}

Reflection reflect(std::span<const uint32_t> words, std::string_view name) {
  return Reflector(words).run(name);
}

}  // namespace stoker::vulkan
