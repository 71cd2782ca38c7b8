@0xc83b5f0a9d7e4216;
# The methods of stoker-cache. Every one may safely be sent twice.
#
# A get or put may carry one descriptor, the client's size-sealed memfd. Values then travel through
# it and not in the message.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct CacheKey {
  space @0 :Data;
  name @1 :Data;
  fields @2 :Data;
  # The key's named fields, encoded as docs/formats.md describes.
}

struct CacheValue {
  size @0 :UInt64;
  union {
    bytes @1 :Data;
    offset @2 :UInt64;
    # Where the value starts in the request's memfd.
  }
}

struct CacheFound {
  costMillis @0 :UInt64;
  union {
    miss @1 :Void;
    value @2 :CacheValue;
    needsRoom @3 :UInt64;
    # The size of a value that did not fit in the reply or the memfd. The lookup was not counted,
    # and the client should ask again with more room.
    error @4 :Text;
  }
}

struct CacheGet {
  enum Counting {
    all @0;
    hits @1;
    # Count only hits, because the client will ask again after a miss.
    none @2;
    # Count nothing, and do not mark the entry as recently used.
  }
  struct Request {
    keys @0 :List(CacheKey);
    counting @1 :Counting;
    room @2 :UInt64;
    # How many bytes of values the reply itself may hold, if that is more than usual.
    origin @3 :UInt64;
    # A random number that identifies the cache which asks, so that a cache can tell when it has
    # been made its own upstream.
  }
  struct Reply {
    found @0 :List(CacheFound);
  }
}

struct CacheContains {
  struct Request {
    keys @0 :List(CacheKey);
  }
  struct Reply {
    present @0 :List(Bool);
  }
}

struct CachePut {
  struct Item {
    key @0 :CacheKey;
    value @1 :CacheValue;
    replace @2 :Bool;
    costMillis @3 :UInt64;
    pin @4 :Bool;
  }
  enum Outcome {
    stored @0;
    same @1;
    # The key had this value already.
    lost @2;
    # The key has another value, which stays.
  }
  struct Request {
    items @0 :List(Item);
  }
  struct Reply {
    outcomes @0 :List(Outcome);
  }
}

struct CacheLease {
  # Asks for the sole right to build a missing key, so that other clients wait for the value instead
  # of building it too.
  enum Outcome {
    granted @0;
    again @1;
    # The key was stored or the wait ran out: look it up, and ask again if need be.
    declined @2;
    # The value could not be stored, so nobody should wait for it.
  }
  struct Request {
    key @0 :CacheKey;
    token @1 :UInt64;
    # A random number that the client picks, and repeats in every request about this lease.
    waitMillis @2 :UInt32;
  }
  struct Reply {
    outcome @0 :Outcome;
    renewMillis @1 :UInt32;
  }
}

struct CacheRenew {
  struct Request {
    key @0 :CacheKey;
    token @1 :UInt64;
  }
  struct Reply {}
}

struct CacheRelease {
  struct Request {
    key @0 :CacheKey;
    token @1 :UInt64;
    built @2 :Bool;
    # The value was built but could not be stored, so the waiters should all build at once instead
    # of taking the lease in turn.
  }
  struct Reply {}
}

struct CacheStats {
  struct Request {}
  struct Reply {
    entries @0 :UInt64;
    pinned @1 :UInt64;
    valueBytes @2 :UInt64;
    storedBytes @3 :UInt64;
    diskBytes @4 :UInt64;
    capBytes @5 :UInt64;
    hits @6 :UInt64;
    misses @7 :UInt64;
    errors @8 :UInt64;
    evictions @9 :UInt64;
    corruptEntries @10 :UInt64;
    rebuilds @11 :UInt64;
    leases @12 :UInt64;
    waiters @13 :UInt64;
    savedSeconds @14 :Float64;
    problem @15 :Text;
  }
}

struct CacheSelection {
  space @0 :Data;
  # An empty namespace selects all of them.
  prefix @1 :Data;
  cursor @2 :Data;
  # This is empty for the first page. For each later one it is the previous reply's `next`, which is
  # empty after the last page.
}

struct CacheList {
  struct Entry {
    key @0 :CacheKey;
    size @1 :UInt64;
    digest @2 :Data;
    createdNanos @3 :UInt64;
    usedNanos @4 :UInt64;
    costMillis @5 :UInt64;
    pinned @6 :Bool;
  }
  struct Request {
    selection @0 :CacheSelection;
    withFields @1 :Bool;
  }
  struct Reply {
    entries @0 :List(Entry);
    next @1 :Data;
  }
}

struct CacheSweep {
  enum Action {
    verify @0;
    pin @1;
    unpin @2;
    clear @3;
    clearPinnedToo @4;
  }
  struct Request {
    selection @0 :CacheSelection;
    action @1 :Action;
  }
  struct Reply {
    entries @0 :UInt64;
    # How many it acted on.
    damaged @1 :List(CacheKey);
    next @2 :Data;
  }
}

struct CacheSync {
  # Makes every earlier change durable.
  struct Request {
    reclaim @0 :Bool;
    # Also gives the space of removed entries back to the file system.
  }
  struct Reply {}
}

struct CacheExplain {
  enum Cause {
    differs @0;
    firstOfKind @1;
    noFields @2;
    evicted @3;
    cleared @4;
    corrupt @5;
  }
  struct Difference {
    field @0 :Data;
    wanted @1 :Data;
    stored @2 :Data;
    # Either is null if that side lacks the field.
  }
  struct Miss {
    key @0 :CacheKey;
    atNanos @1 :UInt64;
    cause @2 :Cause;
    nearest @3 :Data;
    differences @4 :List(Difference);
    moreDifferences @5 :UInt32;
    reordered @6 :Bool;
    partial @7 :Bool;
    # There were too many entries of this kind to compare them all.
  }
  struct Request {
    selection @0 :CacheSelection;
    limit @1 :UInt32;
  }
  struct Reply {
    misses @0 :List(Miss);
    # Newest first.
  }
}
