#include "compile_worker/service.h"
#include "services/host/daemon.h"

int main(int argc, char** argv) {
  return stoker::host::run_daemon(stoker::Daemon::kCompile, stoker::compile::make_service(), argc,
                                  argv);
}
