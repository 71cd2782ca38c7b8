#include "services/client/device/signature.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <sstream>

#include "common/text.h"
#include "services/client/device/elf_symbol.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {
namespace {

using dlpack::data_type_of;
using dlpack::TypeCode;

constexpr dlpack::DataType kAnything{TypeCode::kOpaqueHandle, 0, 1};

// The probe defines `stoker_signature`, an array of 32-bit words. The first is 1 if the function
// returns void and 2 if not. It is never 0, since an array of zeros would not be stored in the
// file. Each later word describes a parameter, with a byte each for its `Parameter::Kind`, its
// DLPack type code and its bits. The probe follows the user's source, so it includes no header, and
// prefixes every name to avoid the user's macros.
constexpr std::string_view kProbe = R"(
template <class> struct stoker_Type { enum : unsigned { stoker_word = 3 << 8, stoker_void = 0 }; };
template <> struct stoker_Type<void> { enum : unsigned { stoker_word = 3 << 8, stoker_void = 1 }; };
#define STOKER_TYPE(type, code) template <> struct stoker_Type<type> { \
  enum : unsigned { stoker_word = (code) << 8 | sizeof(type) << 19, stoker_void = 0 }; };
STOKER_TYPE(signed char, 0) STOKER_TYPE(short, 0) STOKER_TYPE(int, 0) STOKER_TYPE(long, 0)
STOKER_TYPE(long long, 0) STOKER_TYPE(unsigned char, 1) STOKER_TYPE(unsigned short, 1)
STOKER_TYPE(unsigned, 1) STOKER_TYPE(unsigned long, 1) STOKER_TYPE(unsigned long long, 1)
STOKER_TYPE(float, 2) STOKER_TYPE(double, 2) STOKER_TYPE(bool, 6)
STOKER_TYPE(char, char(-1) < char(1) ? 0 : 1)
#if defined(__FLT16_MAX__) && defined(__x86_64__) && !defined(__CUDACC__)
STOKER_TYPE(_Float16, 2)
#endif
#ifdef __CUDA_FP16_H__
STOKER_TYPE(__half, 2)
#endif
#ifdef __CUDA_BF16_H__
STOKER_TYPE(__nv_bfloat16, 4)
#endif
template <class stoker_T> struct stoker_Target : stoker_Type<stoker_T> {};
template <class stoker_T> struct stoker_Target<volatile stoker_T> : stoker_Target<stoker_T> {};
template <> struct stoker_Target<char> : stoker_Type<void> {};
template <class stoker_T> struct stoker_Parameter : stoker_Type<stoker_T> {};
template <class stoker_T> struct stoker_Parameter<stoker_T*> {
  enum : unsigned { stoker_word = stoker_Target<stoker_T>::stoker_word | 1 };
};
template <class stoker_T> struct stoker_Parameter<const stoker_T*> {
  enum : unsigned { stoker_word = stoker_Target<stoker_T>::stoker_word | 2 };
};
template <class stoker_R, class... stoker_A> struct stoker_Signature {
  unsigned stoker_words[sizeof...(stoker_A) + 1] = {
      2 - stoker_Type<stoker_R>::stoker_void, stoker_Parameter<stoker_A>::stoker_word...};
};
#ifdef __CUDACC__
template <class stoker_R, class... stoker_A>
__device__ stoker_Signature<stoker_R, stoker_A...> stoker_describe(stoker_R (*)(stoker_A...));
extern "C" { __device__ decltype(stoker_describe(&STOKER_KERNEL)) stoker_signature{}; }
#else
template <class stoker_R, class... stoker_A>
stoker_Signature<stoker_R, stoker_A...> stoker_describe(stoker_R (*)(stoker_A...));
#pragma GCC visibility push(default)
extern "C" {
decltype(&STOKER_KERNEL) stoker_kernel = &STOKER_KERNEL;
decltype(stoker_describe(stoker_kernel)) stoker_signature{};
}
#pragma GCC visibility pop
#endif
)";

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
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].kind == Parameter::Kind::kScalar && !is_native(parameters[i].dtype)) {
      return fail(Code::kInvalidArgument,
                  "parameter {} of {} is not a pointer, an integer, a bool, a float or a double; "
                  "pass it through a pointer",
                  i, whose);
    }
  }
  return parameters;
}

}  // namespace

Result<std::string> signature_probe(std::string_view kernel_name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c >= 0x80 ||
           std::string_view("_:<>, -*").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (trim(kernel_name).empty() || !std::ranges::all_of(kernel_name, allowed)) {
    return fail(Code::kInvalidArgument, "\"{}\" is not the name of a function",
                printable(kernel_name));
  }
  return fmt::format("\n\n#line 1 \"kernel name\"\n#define STOKER_KERNEL {}{}", kernel_name,
                     kProbe);
}

Error without_probe(Error error, std::string_view kernel_name) {
  if (error.code != Code::kCompileError) {
    return error;
  }
  constexpr std::string_view kMark = "error: ";
  std::istringstream lines(error.message);
  std::string others;
  std::string first;
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("kernel name")) {
      others += line + '\n';
    } else if (const std::size_t at = line.find(kMark); first.empty() && at != std::string::npos) {
      first = line.substr(at + kMark.size());
    }
  }
  if (!first.empty()) {
    error.message = others.find(kMark) != std::string::npos
                        ? others
                        : fmt::format("cannot find kernel {}: {}", kernel_name, first);
  }
  return error;
}

Result<std::vector<Parameter>> read_signature(std::string_view binary,
                                              std::string_view kernel_name) {
  const auto words = read_elf_symbol(binary, "stoker_signature");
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
    parameters.push_back(
        {static_cast<Parameter::Kind>(byte(0)), {static_cast<TypeCode>(byte(1)), byte(2), 1}});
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

std::string describe(const Parameter& parameter) {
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
  // A kernel may take a type that C lacks as unsigned integers of the same width, or as bytes if
  // the elements are packed.
  return pointer.dtype.code == TypeCode::kUInt && !is_native(dtype) &&
         pointer.dtype.bits == std::max<std::size_t>(dtype.element_bits(), 8);
}

}  // namespace stoker::agent
