#include "services/client/device/signature_probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <sstream>

#include "common/text.h"

namespace stoker::agent {
namespace {

// A signature is an array of 32-bit words. The first is 1 if the function returns void and 2 if
// not. It is never 0, since an array of zeros would not be stored in the file. Each later word
// describes a parameter, with a byte each for its `Parameter::Kind`, its DLPack type code and its
// bits. A struct has its size in the upper two bytes instead.
//
// A CPU kernel's entry is two addresses, as cpu_backend.cpp describes. Only the compiler knows
// which registers carry a struct, so the second is that of a function which makes the call.
//
// The probe follows the user's source, so it includes no header, keeps to C++11, and prefixes every
// name to avoid the user's macros.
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
#define STOKER_COMPLEX(type) template <> struct stoker_Target<type> { \
  enum : unsigned { stoker_word = 5 << 8 | sizeof(type) << 19 }; };
#ifndef __CUDACC__
STOKER_COMPLEX(__complex__ float) STOKER_COMPLEX(__complex__ double)
#ifdef _GLIBCXX_COMPLEX
STOKER_COMPLEX(::std::complex<float>) STOKER_COMPLEX(::std::complex<double>)
#endif
#endif
template <class stoker_T, bool = __is_enum(stoker_T),
          bool = (__is_class(stoker_T) || __is_union(stoker_T)) &&
                 stoker_Type<stoker_T>::stoker_word == 3 << 8>
struct stoker_Value : stoker_Type<stoker_T> {};
template <class stoker_T>
struct stoker_Value<stoker_T, true, false> : stoker_Type<__underlying_type(stoker_T)> {};
template <class stoker_T> struct stoker_Value<stoker_T, false, true> {
  enum : unsigned {
    stoker_word = __is_trivially_copyable(stoker_T) && __is_constructible(stoker_T, stoker_T&)
        ? 3 | unsigned(sizeof(stoker_T) < 65535 ? sizeof(stoker_T) : 65535) << 16 : 3u << 8 };
};
template <class stoker_T> struct stoker_Parameter : stoker_Value<stoker_T> {};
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
#define STOKER_DEVICE __device__
#define STOKER_EXPORT(suffix, function) \
  extern "C" { __device__ decltype(stoker_describe(function)) stoker_signature##suffix{}; }
#else
template <class... stoker_A> struct stoker_Mix { enum { stoker_structs = 0, stoker_others = 0 }; };
template <class stoker_T, class... stoker_A> struct stoker_Mix<stoker_T, stoker_A...> {
  enum {
    stoker_structs = stoker_Mix<stoker_A...>::stoker_structs +
                     ((stoker_Parameter<stoker_T>::stoker_word & 255) == 3),
    stoker_others = stoker_Mix<stoker_A...>::stoker_others +
                    (stoker_Parameter<stoker_T>::stoker_word == 3 << 8) };
};
template <class stoker_T> stoker_T stoker_take(const unsigned long*& stoker_words) {
  union stoker_Room { stoker_T stoker_value; stoker_Room() {} } stoker_room;
  __builtin_memcpy(static_cast<void*>(&stoker_room), stoker_words, sizeof(stoker_T));
  stoker_words += (sizeof(stoker_T) + 7) / 8;
  return stoker_room.stoker_value;
}
template <bool, class stoker_R, class... stoker_A> struct stoker_Caller {
  static constexpr decltype(nullptr) stoker_call = nullptr;
};
template <class... stoker_A> struct stoker_Caller<true, void, stoker_A...> {
  stoker_Caller(void (*stoker_f)(stoker_A...), stoker_A... stoker_a) { stoker_f(stoker_a...); }
  static void stoker_call(void (*stoker_f)(stoker_A...), const unsigned long* stoker_words) {
    stoker_Caller{stoker_f, stoker_take<stoker_A>(stoker_words)...};
  }
};
template <class stoker_F> struct stoker_Entry {
  stoker_F stoker_function;
  void (*stoker_call)(stoker_F, const unsigned long*);
};
template <class stoker_R, class... stoker_A>
constexpr stoker_Entry<stoker_R (*)(stoker_A...)> stoker_enter(stoker_R (*stoker_f)(stoker_A...)) {
  return {stoker_f, stoker_Caller<stoker_Mix<stoker_A...>::stoker_structs != 0 &&
                                  stoker_Mix<stoker_A...>::stoker_others == 0,
                                  stoker_R, stoker_A...>::stoker_call};
}
#define STOKER_DEVICE
#define STOKER_EXPORT(suffix, function) extern "C" { \
  [[gnu::visibility("default")]] auto stoker_kernel##suffix = stoker_enter(function); \
  [[gnu::visibility("default")]] decltype(stoker_describe(function)) stoker_signature##suffix{}; }
#endif
template <class stoker_R, class... stoker_A>
STOKER_DEVICE stoker_Signature<stoker_R, stoker_A...> stoker_describe(stoker_R (*)(stoker_A...));
)";

// This gives each name a pair of overloads. The first is viable only if the name is that of one
// function, and the second stands in otherwise.
constexpr std::string_view kTolerantProbe = R"(
struct stoker_Picker {
  template <class stoker_R, class... stoker_A> STOKER_DEVICE static constexpr
  auto stoker_pick(stoker_R (*stoker_f)(stoker_A...)) -> decltype(stoker_f) { return stoker_f; }
};
#define STOKER_EXPORT_IF_FUNCTION(index, name) \
  template <class stoker_P> STOKER_DEVICE constexpr \
  auto stoker_find##index(int) -> decltype(stoker_P::stoker_pick(name)) { return name; } \
  template <class> STOKER_DEVICE constexpr \
  auto stoker_find##index(long) -> int (*)() { return nullptr; } \
  STOKER_EXPORT(index, stoker_find##index<stoker_Picker>(0))
)";

constexpr std::string_view kProbeStart = "\n\n#line 1 \"kernel name\"";

/// Makes the functions' names valid even where `#if` has left their definitions out. A qualified
/// name is looked up through a using-directive only if its own namespace does not declare it.
std::string declare_stand_ins(std::span<const Declaration> functions) {
  std::set<std::string> names;
  std::set<std::string> directives;
  for (const Declaration& function : functions) {
    if (function.in_unnamed_namespace) {
      continue;  // It is found through a using-directive itself, so a stand-in would be ambiguous.
    }
    names.insert(function.name);
    std::string directive = "using namespace ::stoker_absent;";
    for (auto name = function.namespaces.rbegin(); name != function.namespaces.rend(); ++name) {
      directive = fmt::format("namespace {} {{ {} }}", *name, directive);
    }
    directives.insert(std::move(directive));
  }
  return fmt::format("namespace stoker_absent {{ enum stoker_Name {{ {} }}; }}\n{}\n",
                     fmt::join(names, ", "), fmt::join(directives, "\n"));
}

}  // namespace

Result<std::string> probe_one(std::string_view kernel_name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c >= 0x80 ||
           std::string_view("_:<>, -*").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (trim(kernel_name).empty() || !std::ranges::all_of(kernel_name, allowed)) {
    return fail(Code::kInvalidArgument, "\"{}\" is not the name of a function",
                printable(kernel_name));
  }
  return fmt::format("{}\n#define STOKER_KERNEL {}{}STOKER_EXPORT(, &STOKER_KERNEL)\n", kProbeStart,
                     kernel_name, kProbe);
}

std::string probe_all(std::span<const Declaration> functions) {
  std::string probe =
      fmt::format("{}{}{}{}", kProbeStart, kProbe, kTolerantProbe, declare_stand_ins(functions));
  for (std::size_t i = 0; i < functions.size(); ++i) {
    probe += fmt::format("STOKER_EXPORT_IF_FUNCTION({}, ::{})\n", i, functions[i].full_name());
  }
  return probe;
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

}  // namespace stoker::agent
