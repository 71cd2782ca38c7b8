#include "services/contracts/checkpoint/pickle_writer.h"

#include <algorithm>
#include <utility>

namespace stoker::checkpoint {

// Opcodes are named as in Python's pickletools.

PickleWriter::PickleWriter() : out_("\x80\x02") {}  // PROTO 2

void PickleWriter::none() { out_ += 'N'; }

void PickleWriter::boolean(bool value) { out_ += value ? '\x88' : '\x89'; }

void PickleWriter::integer(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  if (std::in_range<uint8_t>(value)) {
    out_ += 'K';  // BININT1
    little_endian(bits, 1);
  } else if (std::in_range<int32_t>(value)) {
    out_ += 'J';  // BININT
    little_endian(bits, 4);
  } else {
    out_ += "\x8a\x08";  // LONG1
    little_endian(bits, 8);
  }
}

void PickleWriter::string(std::string_view text) {
  out_ += 'X';  // BINUNICODE
  little_endian(text.size(), 4);
  out_ += text;
}

void PickleWriter::integer_tuple(std::span<const int64_t> values) {
  begin_tuple();
  for (const int64_t value : values) {
    integer(value);
  }
  end_tuple();
}

void PickleWriter::global(std::string_view module, std::string_view name) {
  const auto found = std::ranges::find(globals_, std::pair(module, name));
  const auto index = static_cast<uint64_t>(found - globals_.begin());
  if (found == globals_.end()) {
    globals_.emplace_back(module, name);
    if (module.empty()) {
      string(name);
    } else {
      out_.append("c").append(module).append("\n").append(name).append("\n");  // GLOBAL
    }
    out_ += 'q';  // BINPUT: one byte is enough for our few classes and symbols, and every dtype
  } else {
    out_ += 'h';  // BINGET
  }
  little_endian(index, 1);
}

void PickleWriter::remember(uint32_t memo) {
  out_ += 'r';  // LONG_BINPUT
  little_endian(memo, 4);
}

void PickleWriter::recall(uint32_t memo) {
  out_ += 'j';  // LONG_BINGET
  little_endian(memo, 4);
}

void PickleWriter::pop() { out_ += '0'; }  // POP

void PickleWriter::append(const PickleWriter& rest) {
  // Leave room for an ending, so that a large pickle is not copied once more.
  constexpr size_t kRoom = size_t{1} << 16U;
  out_.reserve(out_.size() + rest.out_.size() + kRoom);
  out_.append(rest.out_, PickleWriter().out_.size());
  globals_ = rest.globals_;
}

void PickleWriter::begin_tuple() { out_ += '('; }  // MARK

void PickleWriter::end_tuple() { out_ += 't'; }  // TUPLE

void PickleWriter::begin_dict() { out_ += "}("; }  // EMPTY_DICT, MARK

void PickleWriter::end_dict() { out_ += 'u'; }  // SETITEMS

void PickleWriter::begin_list() { out_ += "]("; }  // EMPTY_LIST, MARK

void PickleWriter::end_list() { out_ += 'e'; }  // APPENDS

void PickleWriter::begin_object(std::string_view module, std::string_view name) {
  global(module, name);
  out_ += ")\x81";  // EMPTY_TUPLE, NEWOBJ
}

void PickleWriter::end_object() { out_ += 'b'; }  // BUILD

void PickleWriter::call() { out_ += 'R'; }  // REDUCE

void PickleWriter::persistent() { out_ += 'Q'; }  // BINPERSID

std::string PickleWriter::finish() && {
  out_ += '.';  // STOP
  return std::move(out_);
}

void PickleWriter::little_endian(uint64_t value, int bytes) {
  for (; bytes > 0; --bytes, value >>= 8U) {
    out_ += static_cast<char>(value & 0xffU);
  }
}

}  // namespace stoker::checkpoint
