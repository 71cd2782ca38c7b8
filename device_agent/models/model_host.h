#pragma once

#include <string>

#include "device_agent/agent_settings.h"
#include "services/stack/home.h"

/// What this host offers to models.
namespace stoker::agent {

/// Holds a folder of code for each loaded model. Executors can open its files, but not list them.
Path models_folder(const Home& home);
/// Leaves it there and empty, if it can. If not, only models fail.
void clear_models_folder(const Home& home);

/// The folder of PyTorch's libraries. `Unavailable`, saying what to do, if models cannot run here.
Result<Path> find_libtorch(const AgentSettings& settings);

/// The machine and its vector extensions, in AOTInductor's words: "x86_64 AVX2 AVX512".
std::string describe_processor();

}  // namespace stoker::agent
