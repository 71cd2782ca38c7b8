#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::checkpoint {

/// Writes a Python pickle of protocol 2, using only opcodes that `torch.load(weights_only=True)`
/// accepts, but for that of `pop`. Calls push onto the unpickler's stack, so arguments come before
/// what consumes them. Stoker's C++ has no unpickler.
class PickleWriter {
 public:
  PickleWriter();

  void none();
  void boolean(bool value);
  void integer(int64_t value);
  /// `text` must be UTF-8.
  void string(std::string_view text);
  void integer_tuple(std::span<const int64_t> values);
  /// Pushes a class, function or constant, by name. Repeats are written as references. The names
  /// must outlive the writer.
  void global(std::string_view module, std::string_view name);

  /// Pushes a string that recurs, such as a field's name, in the same way.
  void symbol(std::string_view text) { global({}, text); }

  /// Numbers below this are those by which `global` and `symbol` refer to what they pushed.
  static constexpr uint32_t kFirstMemo = 256;
  /// Notes the top of the stack under a number, by which `recall` pushes it again.
  void remember(uint32_t memo);
  void recall(uint32_t memo);
  void pop();
  /// Goes on with all that `rest` has written. This writer must have pushed no global or symbol.
  void append(const PickleWriter& rest);

  void begin_tuple();
  void end_tuple();
  /// Write keys and values in turn between `begin_dict` and `end_dict`.
  void begin_dict();
  void end_dict();
  void begin_list();
  void end_list();
  /// Pushes an instance that is made without calling `__init__`. Write its state, as one value,
  /// before `end_object`.
  void begin_object(std::string_view module, std::string_view name);
  void end_object();

  /// Calls the function under the top of the stack with the tuple on top.
  void call();
  /// Replaces the top of the stack with what the unpickler's `persistent_load` makes of it.
  void persistent();

  /// Ends the pickle and returns its bytes.
  std::string finish() &&;

 private:
  void little_endian(uint64_t value, int bytes);

  std::string out_;
  std::vector<std::pair<std::string_view, std::string_view>> globals_;
};

}  // namespace stoker::checkpoint
