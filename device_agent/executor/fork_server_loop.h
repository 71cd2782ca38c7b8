#pragma once

namespace stoker::agent {

/// Makes this process the other end of an `ExecutorTemplate`. Returns only in each new executor,
/// which is then a child of the supervisor with descriptors of its own. Call it with one thread.
void serve_as_template();

}  // namespace stoker::agent
