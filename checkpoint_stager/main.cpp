#include "checkpoint_stager/stager_service.h"
#include "services/host/daemon.h"

int main(int argc, char** argv) {
  return stoker::host::run_daemon(stoker::Daemon::kStager,
                                  stoker::checkpoint::make_stager_service(), argc, argv);
}
