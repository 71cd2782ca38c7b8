@0xa97c3e5d1f60b284;
# What every daemon answers.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct DaemonStatus {
  struct Request {}
  struct Reply {
    pid @0 :Int32;
    version @1 :Text;
    problem @2 :Text;
    # Empty if the daemon is healthy.
    metricsUrl @3 :Text;
    address @4 :Text;
    # KEY@HOST:PORT, if it serves other hosts.
  }
}
