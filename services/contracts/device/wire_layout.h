#pragma once

#include "services/contracts/device/layout.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// Cap'n Proto's own conversion stops at a zero byte, which would make two names one.
inline capnp::Text::Reader whole(const std::string& text) { return {text.c_str(), text.size()}; }

inline void write_layout(const Layout& layout, schema::AgentLayout::Builder to) {
  to.setCode(static_cast<uint8_t>(layout.dtype.code));
  to.setBits(layout.dtype.bits);
  to.setLanes(layout.dtype.lanes);
  to.setShape(kj::arrayPtr(layout.shape.data(), layout.shape.size()));
}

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
