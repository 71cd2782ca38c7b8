#pragma once

#include "services/client/compile/job.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

void write_job(const Job& job, schema::CompileJob::Builder message);
/// `InvalidArgument` unless the job is safe to lay out on disk.
Result<Job> read_job(schema::CompileJob::Reader message);

}  // namespace stoker::compile
