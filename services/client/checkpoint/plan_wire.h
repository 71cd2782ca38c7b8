#pragma once

#include "services/client/checkpoint/plan.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

void write_plan(const Plan& plan, schema::StagerPlan::Builder out);
Result<std::shared_ptr<const Plan>> read_plan(schema::StagerPlan::Reader in);

}  // namespace stoker::checkpoint
