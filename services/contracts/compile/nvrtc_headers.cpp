#include "services/contracts/compile/nvrtc_headers.h"

#include <fmt/format.h>

#include <array>

#include "common/text.h"

namespace stoker::compile {
namespace {

/// One of C's headers, such as "math" for <math.h> and <cmath>.
struct StandIn {
  std::string_view stem;
  std::string_view text;
  /// The names, separated by spaces, that its C++ form also declares in `std`.
  std::string_view names{};
};

// These must be the types that <cuda/std/cstdint> declares under NVRTC, since a source may have
// both.
constexpr std::string_view kIntegerHeader = R"(#include <limits.h>
#include <stddef.h>
typedef signed char int8_t, int_least8_t, int_fast8_t;
typedef short int16_t, int_least16_t, int_fast16_t;
typedef int int32_t, int_least32_t, int_fast32_t;
typedef long long int64_t, int_least64_t, int_fast64_t, intptr_t, intmax_t;
typedef unsigned char uint8_t, uint_least8_t, uint_fast8_t;
typedef unsigned short uint16_t, uint_least16_t, uint_fast16_t;
typedef unsigned uint32_t, uint_least32_t, uint_fast32_t;
typedef unsigned long long uint64_t, uint_least64_t, uint_fast64_t, uintptr_t, uintmax_t;
)";

/// NVIDIA's <cuda/std/...> headers define the same limits in other words, which would be a warning.
constexpr std::string_view kAllowRedefinitions = "#pragma nv_diag_suppress 47\n";

constexpr std::string_view kIntegerNames =
    "int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t intptr_t uintptr_t intmax_t "
    "uintmax_t int_least8_t int_least16_t int_least32_t int_least64_t uint_least8_t uint_least16_t "
    "uint_least32_t uint_least64_t int_fast8_t int_fast16_t int_fast32_t int_fast64_t uint_fast8_t "
    "uint_fast16_t uint_fast32_t uint_fast64_t size_t";

constexpr std::string_view kMathNames =
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 "
    "expm1 "
    "fabs fdim floor fma fmax fmin fmod frexp hypot ilogb isfinite isinf isnan ldexp lgamma llrint "
    "llround log log10 log1p log2 logb lrint lround modf nan nearbyint nextafter pow remainder "
    "remquo rint round scalbn signbit sin sinh sqrt tan tanh tgamma trunc ceilf cosf expf fabsf "
    "floorf fmaxf fminf logf powf sinf sqrtf tanhf";

constexpr auto kStandIns = std::to_array<StandIn>({
    {"assert", ""},
    {"ctype", ""},
    {"errno", ""},
    {"float", kAllowRedefinitions},
    {"inttypes", "#include <stdint.h>\n", kIntegerNames},
    {"limits", kAllowRedefinitions},
    {"math", "", kMathNames},
    {"stdarg", ""},
    {"stdbool", ""},
    {"stddef", "", "size_t ptrdiff_t"},
    {"stdint", kIntegerHeader, kIntegerNames},
    {"stdio", "#include <stddef.h>\n", "size_t printf"},
    {"stdlib", "#include <sys/types.h>\n", "size_t abs labs llabs malloc free"},
    {"string", "#include <stddef.h>\n", "size_t memcpy memset"},
    {"time", "#include <stddef.h>\n", "size_t clock clock_t"},
});

/// A macro of the header with that stem.
struct StandardMacro {
  std::string_view stem;
  std::string_view head;
  std::string_view value;
};

constexpr auto kStandardMacros = std::to_array<StandardMacro>({
    {"float", "FLT_RADIX", "2"},
    {"float", "FLT_MANT_DIG", "24"},
    {"float", "FLT_DIG", "6"},
    {"float", "FLT_MIN_EXP", "(-125)"},
    {"float", "FLT_MAX_EXP", "128"},
    {"float", "FLT_EPSILON", "1.192092896e-7f"},
    {"float", "FLT_MIN", "1.175494351e-38f"},
    {"float", "FLT_MAX", "3.402823466e+38f"},
    {"float", "DBL_MANT_DIG", "53"},
    {"float", "DBL_DIG", "15"},
    {"float", "DBL_MIN_EXP", "(-1021)"},
    {"float", "DBL_MAX_EXP", "1024"},
    {"float", "DBL_EPSILON", "2.2204460492503131e-16"},
    {"float", "DBL_MIN", "2.2250738585072014e-308"},
    {"float", "DBL_MAX", "1.7976931348623157e+308"},
    {"limits", "CHAR_BIT", "8"},
    {"limits", "CHAR_MIN", "(-128)"},
    {"limits", "CHAR_MAX", "127"},
    {"limits", "SCHAR_MIN", "(-128)"},
    {"limits", "SCHAR_MAX", "127"},
    {"limits", "UCHAR_MAX", "255"},
    {"limits", "SHRT_MIN", "(-32768)"},
    {"limits", "SHRT_MAX", "32767"},
    {"limits", "USHRT_MAX", "65535"},
    {"limits", "INT_MIN", "(-2147483647 - 1)"},
    {"limits", "INT_MAX", "2147483647"},
    {"limits", "UINT_MAX", "4294967295U"},
    {"limits", "LONG_MIN", "(-9223372036854775807L - 1)"},
    {"limits", "LONG_MAX", "9223372036854775807L"},
    {"limits", "ULONG_MAX", "18446744073709551615UL"},
    {"limits", "LLONG_MIN", "(-9223372036854775807LL - 1)"},
    {"limits", "LLONG_MAX", "9223372036854775807LL"},
    {"limits", "ULLONG_MAX", "18446744073709551615ULL"},
    {"math", "INFINITY", "(1.0f / 0.0f)"},
    {"math", "HUGE_VALF", "(1.0f / 0.0f)"},
    {"math", "HUGE_VAL", "(1.0 / 0.0)"},
    {"math", "NAN", "(0.0f / 0.0f)"},
    {"math", "M_E", "2.7182818284590452354"},
    {"math", "M_LOG2E", "1.4426950408889634074"},
    {"math", "M_LOG10E", "0.43429448190325182765"},
    {"math", "M_LN2", "0.69314718055994530942"},
    {"math", "M_LN10", "2.30258509299404568402"},
    {"math", "M_PI", "3.14159265358979323846"},
    {"math", "M_PI_2", "1.57079632679489661923"},
    {"math", "M_PI_4", "0.78539816339744830962"},
    {"math", "M_1_PI", "0.31830988618379067154"},
    {"math", "M_2_PI", "0.63661977236758134308"},
    {"math", "M_2_SQRTPI", "1.12837916709551257390"},
    {"math", "M_SQRT2", "1.41421356237309504880"},
    {"math", "M_SQRT1_2", "0.70710678118654752440"},
    {"stddef", "offsetof(type, member)", "((size_t)__INTADDR__(&((type*)0)->member))"},
    {"stdint", "INT8_MIN", "(-128)"},
    {"stdint", "INT8_MAX", "127"},
    {"stdint", "UINT8_MAX", "255"},
    {"stdint", "INT16_MIN", "(-32768)"},
    {"stdint", "INT16_MAX", "32767"},
    {"stdint", "UINT16_MAX", "65535"},
    {"stdint", "INT32_MIN", "(-2147483647 - 1)"},
    {"stdint", "INT32_MAX", "2147483647"},
    {"stdint", "UINT32_MAX", "4294967295U"},
    {"stdint", "INT64_MIN", "(-9223372036854775807LL - 1)"},
    {"stdint", "INT64_MAX", "9223372036854775807LL"},
    {"stdint", "UINT64_MAX", "18446744073709551615ULL"},
    {"stdint", "SIZE_MAX", "18446744073709551615UL"},
    {"stdint", "INT32_C(value)", "value"},
    {"stdint", "UINT32_C(value)", "value##U"},
    {"stdint", "INT64_C(value)", "value##LL"},
    {"stdint", "UINT64_C(value)", "value##ULL"},
    {"stdlib", "RAND_MAX", "2147483647"},
});

constexpr std::string_view kSystemTypesHeader = R"(#include <stdint.h>
typedef long ssize_t;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
)";

constexpr std::string_view kHostOnlyHeaders =
    "algorithm chrono fcntl.h fstream functional getopt.h iomanip iostream malloc.h map memory "
    "memory.h numeric omp.h pthread.h random signal.h sstream stdexcept string strings.h "
    "sys/stat.h sys/time.h unistd.h unordered_map vector";

}  // namespace

std::map<std::string, std::string> nvrtc_standard_headers() {
  std::map<std::string, std::string> headers{{"sys/types.h", std::string(kSystemTypesHeader)}};
  for (const std::string_view name : split(kHostOnlyHeaders, ' ')) {
    headers.try_emplace(std::string(name));
  }
  for (const auto& [stem, text, names] : kStandIns) {
    headers[fmt::format("{}.h", stem)] = text;
    std::string& in_std = headers[fmt::format("c{}", stem)] =
        fmt::format("#include <{}.h>\n", stem);
    for (const std::string_view name : split(names, ' ')) {
      in_std += fmt::format("namespace std {{ using ::{}; }}\n", name);
    }
  }
  for (const auto& [stem, head, value] : kStandardMacros) {
    headers[fmt::format("{}.h", stem)] += fmt::format("#ifndef {}\n#define {} {}\n#endif\n",
                                                      head.substr(0, head.find('(')), head, value);
  }
  for (auto& [name, text] : headers) {
    // The line directive keeps the folder that they are written to out of messages and binaries.
    text = fmt::format("#pragma once\n#line 1 \"{}\"\n{}", name, text);
  }
  return headers;
}

}  // namespace stoker::compile
