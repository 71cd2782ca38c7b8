#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stoker/device.h"

/// A rough reading of C++ or CUDA source that does no preprocessing. It misses what macros define,
/// and sees what `#if` leaves out, so treat its answers as guesses for the compiler to confirm.
namespace stoker::agent {

/// A declaration at namespace scope.
struct Declaration {
  /// Where it lies in the text, in bytes.
  std::size_t begin = 0;
  std::size_t end = 0;
  /// The same in lines, which count from 1.
  uint32_t first_line = 0;
  uint32_t last_line = 0;
  /// Whether it has one of CUDA's words for code and data on a GPU, such as `__global__`.
  bool is_device_code = false;
  bool defines_type = false;
  /// Whether it may give a constant or a type's name, which device code can use unmarked.
  bool may_be_constant = false;
  /// Whether it is like `using std::cout`.
  bool uses_std_name = false;
  /// The function template that it instantiates or specializes, if any.
  std::string instance_of{};
  /// Where its `constexpr` or `consteval` lies in the text, if it has one before its body.
  std::optional<std::size_t> constexpr_at{};

  // The rest is set only for the definition of a free function.

  /// The named namespaces around it, outermost first.
  std::vector<std::string> namespaces{};
  std::string name{};
  /// The last word of each parameter, which is its name unless it has none.
  std::vector<std::string> parameter_names{};
  bool is_template = false;
  bool in_unnamed_namespace = false;
  /// Whether it is static, inline or the like, so that it is compiled only if something uses it.
  bool is_optional = false;

  /// Returns a name such as "ops::scale".
  std::string full_name() const;
};

/// Lists the declarations of one file, in order.
std::vector<Declaration> outline(std::string_view text);

/// Overwrites one of the text's declarations with spaces. Line breaks and directives stay.
void blank(std::string& text, const Declaration& declaration);

/// Lists the free functions that a kernel's source defines, with those of the headers that it
/// includes by `#include "name"`.
std::vector<Declaration> functions_of(const KernelSource& source);

/// Returns the names of the `count` parameters of `kernel_name`, which may have template arguments.
/// The result is empty if no definition has that many, or several do and they disagree.
std::vector<std::string> find_parameter_names(const std::vector<Declaration>& functions,
                                              std::string_view kernel_name, std::size_t count);

}  // namespace stoker::agent
