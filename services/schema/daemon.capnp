@0xa97c3e5d1f60b284;
# The methods that every daemon has.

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
    reloadProblem @5 :Text;
    # Why the last reload kept the old config or keys. Empty if it did not.
    keysAwaitingRestart @6 :Text;
    # The config keys, such as "listen, upstream", that a reload changed but that the daemon reads
    # only when it starts.
    outdated @7 :Text;
    # Says that the daemon's program has changed on disk, if it has and the daemon works on.
  }
}

struct DaemonRetire {
  # Asks a private daemon whose program has changed on disk to give up its endpoint. It does so only
  # if that costs no job anything.
  struct Request {}
  struct Reply {
    isLeaving @0 :Bool;
  }
}

struct DaemonMetrics {
  struct Request {}
  struct Reply {
    text @0 :Data;
    # The metrics in Prometheus's text format, as /metrics serves them.
  }
}

struct DaemonTrace {
  # Records spans from the first call until its session ends. Each call takes those recorded so far.
  struct Request {}
  struct Reply {
    spans @0 :List(Span);
    dropped @1 :UInt64;
  }
  struct Span {
    name @0 :Data;
    detail @1 :Data;
    pid @2 :Int32;
    thread @3 :Int32;
    # 0 for a request in progress, which belongs to no thread.
    beginNanos @4 :UInt64;
    endNanos @5 :UInt64;
    # Both times are on the host's monotonic clock.
    request @6 :UInt64;
    # The same in all the spans of one request. 0 if it served none.
    process @7 :Data;
  }
}
