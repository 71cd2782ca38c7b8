#include "cache_service/service.h"
#include "services/host/daemon.h"

int main(int argc, char** argv) {
  return stoker::host::run_daemon(stoker::Daemon::kCache, stoker::cache::make_service(), argc,
                                  argv);
}
