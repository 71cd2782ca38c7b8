#pragma once

#include "services/contracts/device/layout.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// Wraps a string for a Cap'n Proto message, including any zero bytes in it. The library's own
/// conversion stops at the first, which would make two different names equal.
inline capnp::Text::Reader as_text(const std::string& text) { return {text.c_str(), text.size()}; }

inline void write_layout(const Layout& layout, schema::AgentLayout::Builder to) {
  to.setCode(static_cast<uint8_t>(layout.dtype.code));
  to.setBits(layout.dtype.bits);
  to.setLanes(layout.dtype.lanes);
  to.setShape(kj::arrayPtr(layout.shape.data(), layout.shape.size()));
}

/// Checks the layout as `Layout::of` does, since it comes from another process.
inline Result<Layout> read_layout(schema::AgentLayout::Reader from) {
  std::vector<int64_t> shape;
  for (const int64_t extent : from.getShape()) {
    shape.push_back(extent);
  }
  return Layout::of(
      {static_cast<dlpack::TypeCode>(from.getCode()), from.getBits(), from.getLanes()},
      std::move(shape));
}

}  // namespace stoker::agent
