#include "loop_guard.h"

#include <algorithm>
#include <utility>

#include "failure.h"

namespace stoker::vulkan {
namespace {

/// Adds the guard to a module. The entry point's code moves to a new function, and a new entry
/// point calls that and then runs the extra loop. The new entry point takes the old one's id, so
/// that every reference to it stays valid.
class Rewriter {
 public:
  Rewriter(std::span<const uint32_t> words, uint32_t function, uint32_t binding)
      : out_(words.begin(), words.begin() + kHeaderWords),
        version_(words[kVersionWord]),
        entry_(function),
        binding_(binding) {}

  std::vector<uint32_t> run(std::span<const Instruction> instructions) && {
    bool decorated = false;
    bool declared = false;
    for (const Instruction& each : instructions) {
      std::vector<uint32_t> operands(each.operands.begin(), each.operands.end());
      if (each.op == spv::OpEntryPoint && each[1] == entry_ && version_ >= spirv_version(4)) {
        operands.push_back(buffer_);
      } else if (each.op == spv::OpDecorate && !std::exchange(decorated, true)) {
        decorate();
      } else if (each.op == spv::OpTypeBool) {
        bool_ = each[0];
      } else if (each.op == spv::OpTypeInt && each[1] == 32 && each[2] == 0) {
        uint_ = each[0];
      } else if (each.op == spv::OpFunction && !std::exchange(declared, true)) {
        declare();
      }
      if (each.op == spv::OpFunction && each[1] == entry_) {
        void_ = each[0];
        function_type_ = each[3];
        operands[1] = body_;
      }
      emit(each.op, operands);
    }
    define_entry();
    return std::move(out_);
  }

 private:
  uint32_t new_id() { return out_[kBoundWord]++; }

  void emit(spv::Op op, const std::vector<uint32_t>& operands) {
    if (operands.size() >= spv::OpCodeMask) {
      refuse("the SPIR-V has an entry point with too many variables");
    }
    out_.push_back((static_cast<uint32_t>(operands.size() + 1) << spv::WordCountShift) | op);
    out_.insert(out_.end(), operands.begin(), operands.end());
  }

  uint32_t add_type(spv::Op op, std::vector<uint32_t> operands) {
    operands.insert(operands.begin(), new_id());
    emit(op, operands);
    return operands[0];
  }

  uint32_t add_value(spv::Op op, uint32_t type, std::vector<uint32_t> operands) {
    operands.insert(operands.begin(), {type, new_id()});
    emit(op, operands);
    return operands[1];
  }

  bool has_storage_class() const { return version_ >= spirv_version(3); }

  void decorate() {
    emit(spv::OpDecorate,
         {block_, has_storage_class() ? spv::DecorationBlock : spv::DecorationBufferBlock});
    emit(spv::OpMemberDecorate, {block_, 0, spv::DecorationOffset, offsetof(LoopGuard, rounds)});
    emit(spv::OpMemberDecorate, {block_, 1, spv::DecorationOffset, offsetof(LoopGuard, tripped)});
    emit(spv::OpDecorate, {buffer_, spv::DecorationDescriptorSet, 0});
    emit(spv::OpDecorate, {buffer_, spv::DecorationBinding, binding_});
  }

  void declare() {
    const uint32_t storage =
        has_storage_class() ? spv::StorageClassStorageBuffer : spv::StorageClassUniform;
    // A scalar type may be declared only once.
    bool_ = bool_ != 0 ? bool_ : add_type(spv::OpTypeBool, {});
    uint_ = uint_ != 0 ? uint_ : add_type(spv::OpTypeInt, {32, 0});
    member_ = add_type(spv::OpTypePointer, {storage, uint_});
    zero_ = add_value(spv::OpConstant, uint_, {0});
    one_ = add_value(spv::OpConstant, uint_, {1});
    emit(spv::OpTypeStruct, {block_, uint_, uint_});
    const uint32_t pointer = add_type(spv::OpTypePointer, {storage, block_});
    emit(spv::OpVariable, {pointer, buffer_, storage});
  }

  /// Emits the new entry point, which in GLSL would be `body(); uint done = 0; do { ++done; } while
  /// (done < rounds); if (done != rounds) tripped = 1;`.
  void define_entry() {
    const uint32_t start = new_id();
    const uint32_t loop = new_id();
    const uint32_t after = new_id();
    const uint32_t report = new_id();
    const uint32_t end = new_id();
    const uint32_t done = new_id();
    emit(spv::OpFunction, {void_, entry_, spv::FunctionControlMaskNone, function_type_});
    emit(spv::OpLabel, {start});
    add_value(spv::OpFunctionCall, void_, {body_});
    const uint32_t rounds_at = add_value(spv::OpAccessChain, member_, {buffer_, zero_});
    const uint32_t rounds = add_value(spv::OpLoad, uint_, {rounds_at});
    emit(spv::OpBranch, {loop});

    emit(spv::OpLabel, {loop});
    const uint32_t before = add_value(spv::OpPhi, uint_, {zero_, start, done, loop});
    emit(spv::OpIAdd, {uint_, done, before, one_});
    const uint32_t more = add_value(spv::OpULessThan, bool_, {done, rounds});
    emit(spv::OpLoopMerge, {after, loop, spv::LoopControlDontUnrollMask});
    emit(spv::OpBranchConditional, {more, loop, after});

    emit(spv::OpLabel, {after});
    const uint32_t cut_short = add_value(spv::OpINotEqual, bool_, {done, rounds});
    emit(spv::OpSelectionMerge, {end, spv::SelectionControlMaskNone});
    emit(spv::OpBranchConditional, {cut_short, report, end});

    emit(spv::OpLabel, {report});
    const uint32_t tripped_at = add_value(spv::OpAccessChain, member_, {buffer_, one_});
    emit(spv::OpStore, {tripped_at, one_});
    emit(spv::OpBranch, {end});

    emit(spv::OpLabel, {end});
    emit(spv::OpReturn, {});
    emit(spv::OpFunctionEnd, {});
  }

  std::vector<uint32_t> out_;
  const uint32_t version_;
  const uint32_t entry_;
  const uint32_t binding_;
  const uint32_t body_ = new_id();
  const uint32_t block_ = new_id();
  const uint32_t buffer_ = new_id();
  uint32_t void_ = 0;
  uint32_t function_type_ = 0;
  uint32_t bool_ = 0;
  uint32_t uint_ = 0;
  uint32_t member_ = 0;
  uint32_t zero_ = 0;
  uint32_t one_ = 0;
};

}  // namespace

std::optional<std::vector<uint32_t>> with_loop_guard(std::span<const uint32_t> words,
                                                     uint32_t function, uint32_t binding) {
  const std::vector<Instruction> instructions = instructions_of(words);
  const auto has = [&](spv::Op op) {
    return std::ranges::find(instructions, op, &Instruction::op) != instructions.end();
  };
  if (!has(spv::OpLoopMerge) || !has(spv::OpDecorate)) {
    return std::nullopt;
  }
  return Rewriter(words, function, binding).run(instructions);
}

}  // namespace stoker::vulkan
