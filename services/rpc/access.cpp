#include "services/rpc/access.h"

#include <algorithm>
#include <array>

namespace stoker::rpc {

std::string_view name_of(Right right) {
  constexpr std::array<std::string_view, 5> kNames{"read", "write", "build", "run", "checkpoints"};
  return kNames.at(static_cast<std::size_t>(right));
}

bool Grant::allows(Right right) const { return std::ranges::find(rights, right) != rights.end(); }

bool Grant::allows(Right right, std::string_view space) const {
  return allows(right) && (spaces.empty() || std::ranges::find(spaces, space) != spaces.end());
}

}  // namespace stoker::rpc
