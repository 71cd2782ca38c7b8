#include "device_agent/agent_service.h"
#include "services/host/daemon.h"

int main(int argc, char** argv) {
  return stoker::host::run_daemon(stoker::Daemon::kAgent, stoker::agent::make_agent_service(), argc,
                                  argv);
}
