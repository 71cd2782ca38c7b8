#include "services/client/device/signature.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "common/text.h"
#include "services/client/device/elf_symbol.h"
#include "services/client/device/signature_probe.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {
namespace {

using dlpack::data_type_of;
using dlpack::TypeCode;

constexpr dlpack::DataType kAnything{TypeCode::kOpaqueHandle, 0, 1};

const std::map<std::string, dlpack::DataType>& c_types() {
  static const auto* const types =
      new std::map<std::string, dlpack::DataType>{{"bool", data_type_of<bool>()},
                                                  {"char", data_type_of<char>()},
                                                  {"signed char", data_type_of<int8_t>()},
                                                  {"unsigned char", data_type_of<uint8_t>()},
                                                  {"short", data_type_of<int16_t>()},
                                                  {"unsigned short", data_type_of<uint16_t>()},
                                                  {"int", data_type_of<int32_t>()},
                                                  {"unsigned", data_type_of<uint32_t>()},
                                                  {"unsigned int", data_type_of<uint32_t>()},
                                                  {"long", data_type_of<int64_t>()},
                                                  {"long int", data_type_of<int64_t>()},
                                                  {"long long", data_type_of<int64_t>()},
                                                  {"unsigned long", data_type_of<uint64_t>()},
                                                  {"unsigned long long", data_type_of<uint64_t>()},
                                                  {"size_t", data_type_of<uint64_t>()},
                                                  {"float", data_type_of<float>()},
                                                  {"double", data_type_of<double>()},
                                                  {"void", kAnything}};
  return *types;
}

std::optional<dlpack::DataType> find_type(std::string_view name) {
  if (const auto found = c_types().find(std::string(name)); found != c_types().end()) {
    return found->second;
  }
  const auto named = parse_data_type(name.ends_with("_t") ? name.substr(0, name.size() - 2) : name);
  return named ? std::optional(*named) : std::nullopt;
}

Result<Parameter> parse_parameter(const std::string& text) {
  const std::size_t star = text.find('*');
  const bool pointer = star != std::string::npos;
  std::istringstream words(text.substr(0, star));
  bool constant = false;
  std::string name;
  for (std::string word; words >> word;) {
    constant |= word == "const";
    if (word != "const") {
      name += (name.empty() ? "" : " ") + word;
    }
  }
  auto dtype = find_type(name);
  if (!dtype && !pointer) {
    // The last word may be the parameter's name. If it is a type, as in "long double", dropping it
    // would change the meaning.
    const std::size_t space = name.rfind(' ');
    if (space != std::string::npos && !find_type(name.substr(space + 1))) {
      dtype = find_type(name.substr(0, space));
    }
  }
  if (!dtype) {
    return fail(Code::kInvalidArgument, "the signature has the unknown type \"{}\"",
                printable(trim(text)));
  }
  if (!pointer) {
    return Parameter{Parameter::Kind::kScalar, *dtype};
  }
  return Parameter{constant ? Parameter::Kind::kConstPointer : Parameter::Kind::kPointer,
                   name == "char" ? kAnything : *dtype};
}

/// Whether every C compiler has this type, so that it can be passed by value.
bool is_native(dlpack::DataType dtype) {
  const bool whole = dtype.lanes == 1 && dtype.bits >= 8 && dtype.bits <= 64;
  return whole &&
         (dtype.code == TypeCode::kInt || dtype.code == TypeCode::kUInt ||
          dtype.code == TypeCode::kBool || (dtype.code == TypeCode::kFloat && dtype.bits >= 32));
}

Result<std::vector<Parameter>> checked(std::vector<Parameter> parameters, std::string_view whose) {
  if (parameters.size() > kMaxParameters) {
    return fail(Code::kInvalidArgument, "{} has {} parameters, and the limit is {}", whose,
                parameters.size(), kMaxParameters);
  }
  std::size_t words = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    words += (size_of(parameters[i]) + 7) / 8;
    if (parameters[i].kind == Parameter::Kind::kScalar && !is_native(parameters[i].dtype)) {
      return fail(Code::kInvalidArgument,
                  "parameter {} of {} is not a pointer, an integer, a bool, an enum, a float, a "
                  "double or a trivially copyable struct; pass it through a pointer",
                  i, whose);
    }
  }
  if (words > kMaxParameters) {
    return fail(Code::kInvalidArgument,
                "the parameters of {} take {} bytes, and the limit is {}; pass a large struct "
                "through a pointer",
                whose, 8 * words, 8 * kMaxParameters);
  }
  return parameters;
}

}  // namespace

Result<std::vector<Parameter>> read_signature(std::string_view binary, std::string_view kernel_name,
                                              std::string_view suffix) {
  const auto words = read_elf_symbol(binary, fmt::format("{}{}", kSignatureSymbol, suffix));
  if (!words || words->empty() || words->size() % 4 != 0) {
    return fail(Code::kInvalidArgument,
                "the binary of kernel {} does not describe its parameters; check that its options "
                "leave a linked binary with its symbols",
                kernel_name);
  }
  if (words->front() != 1) {
    return fail(Code::kInvalidArgument,
                "kernel {} returns a value; return void, and write the result through a pointer",
                kernel_name);
  }
  std::vector<Parameter> parameters;
  for (std::size_t at = 4; at < words->size(); at += 4) {
    const auto byte = [&](std::size_t i) { return static_cast<uint8_t>((*words)[at + i]); };
    const auto kind = static_cast<Parameter::Kind>(byte(0));
    const auto struct_bytes = static_cast<uint16_t>(byte(2) | byte(3) << 8U);
    parameters.push_back(
        {kind, kind == Parameter::Kind::kStruct
                   ? dlpack::DataType{TypeCode::kOpaqueHandle, 8, struct_bytes}
                   : dlpack::DataType{static_cast<TypeCode>(byte(1)), byte(2), 1}});
  }
  return checked(std::move(parameters), fmt::format("kernel {}", kernel_name));
}

Result<std::vector<Parameter>> parse_signature(std::string_view text) {
  text = trim(text);
  if (text.starts_with('(') && text.ends_with(')')) {
    text = trim(text.substr(1, text.size() - 2));
  }
  std::vector<Parameter> parameters;
  std::istringstream list{std::string(text == "void" ? "" : text)};
  for (std::string item; std::getline(list, item, ',');) {
    STOKER_ASSIGN(const Parameter parameter, parse_parameter(item));
    parameters.push_back(parameter);
  }
  return checked(std::move(parameters), "the signature");
}

std::size_t size_of(const Parameter& parameter) {
  const bool by_value =
      parameter.kind == Parameter::Kind::kScalar || parameter.kind == Parameter::Kind::kStruct;
  return by_value ? parameter.dtype.element_bits() / 8 : sizeof(uint64_t);
}

std::string describe(const Parameter& parameter) {
  if (parameter.kind == Parameter::Kind::kStruct) {
    return fmt::format("struct of {} bytes", size_of(parameter));
  }
  return fmt::format(
      "{}{}{}", parameter.kind == Parameter::Kind::kConstPointer ? "const " : "",
      parameter.dtype.code == TypeCode::kOpaqueHandle ? "void" : data_type_name(parameter.dtype),
      parameter.kind == Parameter::Kind::kScalar ? "" : "*");
}

std::string describe_all(std::span<const Parameter> parameters) {
  std::string text;
  for (const Parameter& parameter : parameters) {
    text.append(text.empty() ? "" : ", ").append(describe(parameter));
  }
  return text;
}

bool accepts(const Parameter& pointer, dlpack::DataType dtype) {
  if (pointer.dtype.code == TypeCode::kOpaqueHandle || pointer.dtype == dtype) {
    return true;
  }
  if (pointer.dtype.code == TypeCode::kComplex) {
    return dtype.code == TypeCode::kFloat && 2 * dtype.element_bits() == pointer.dtype.bits;
  }
  // A kernel may take a type that C lacks as unsigned integers of the same width, or as bytes if
  // the elements are packed.
  return pointer.dtype.code == TypeCode::kUInt && !is_native(dtype) &&
         pointer.dtype.bits == std::max<std::size_t>(dtype.element_bits(), 8);
}

}  // namespace stoker::agent
