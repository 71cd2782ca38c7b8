@0xb6e2a90c47d35f18;
# The compile pool. A build names its input files by digest, and the pool computes the cache key
# from the build itself, so a client cannot store a result under another build's key.
#
# Type ids come from names, so these keep theirs: a "job" here is a build, and a "loan" is the
# assignment of a build to a joined host.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct CompileToolchain {
  # The fields of `stoker::compile::ToolchainName`, which describes them.
  kind @0 :Text;
  digest @1 :Data;
  program @2 :Text;
  searchPath @3 :Text;
  components @4 :List(Text);
}

struct CompileJob {
  # The fields of `stoker::compile::BuildSpec`, which describes them.
  toolchain @0 :CompileToolchain;
  flags @1 :List(Text);
  forcedIncludes @2 :List(Text);
  linkArguments @3 :List(Text);
  sourcePath @4 :Text;
  sourceText @5 :Data;
  sourceDirectory @6 :Text;
  workingDirectory @7 :Text;
  headers @8 :Data;
  libraries @9 :Data;
  headersOnly @10 :Bool;
  isC @11 :Bool;
  movedFolders @12 :UInt8;
}

struct CompileSubmit {
  # Answered when the build ends. An error means that the pool could not do the build, and that the
  # client should.
  struct Request {
    job @0 :CompileJob;
    priority @1 :UInt8;
    # A `stoker::BuildPriority`.
    share @2 :Text;
    # The pool takes turns among a user's clients. Requests with the same share count as one
    # client's.
    ticket @3 :UInt64;
    # Names this request, within its session, to `CompileCancel`.
    space @4 :Text;
    # The cache namespace to keep the product in.
  }
  struct Reply {
    union {
      missing @0 :List(Data);
      # Upload the inputs with these digests, then submit again.
      product @1 :Data;
      # The build's output, packed as it is stored in the cache.
      failure @2 :Data;
      # What the compiler printed, or which limit stopped it.
    }
    reused @3 :Bool;
    # No compiler ran for this request: it joined another, or the cache had the product by now.
    queueWaitNanos @4 :UInt64;
    queueDepth @5 :UInt32;
  }
}

struct CompileUpload {
  struct Request {
    contents @0 :List(Data);
  }
  struct Reply {}
}

struct CompileCancel {
  struct Request {
    ticket @0 :UInt64;
  }
  struct Reply {}
}

# The remaining methods are for a host that has joined the pool. It takes one build at a time per
# free worker. Each build that it takes is a loan, which is valid only within the session that
# took it.

struct CompileBorrow {
  # Asks for work. The pool holds the request until it has a build or asks about a toolchain. A
  # newer request from the same session replaces this one.
  struct Request {
    have @0 :List(Data);
    lack @1 :List(Data);
    # The digests of the toolchains that the host has looked for, and found or not found.
    prompt @2 :Bool;
    # Answer `nothing` at once, so that the host knows that it has been let in.
  }
  struct Reply {
    union {
      nothing @0 :Void;
      # Ask again.
      lookFor @1 :CompileToolchain;
      # A build needs this toolchain. Look for it, and ask again with it in one of the lists.
      job @2 :CompileJob;
    }
    loan @3 :UInt64;
    timeLimitNanos @4 :UInt64;
    memoryLimit @5 :UInt64;
    outputLimit @6 :UInt64;
  }
}

struct CompileFetch {
  struct Request {
    loan @0 :UInt64;
    digests @1 :List(Data);
  }
  struct Reply {
    contents @0 :List(Data);
    # The contents of the first few digests, as many as fit in one reply.
  }
}

struct CompileRenew {
  # The host sends this every second. A build whose loan is not renewed goes back in the queue.
  struct Request {
    loans @0 :List(UInt64);
  }
  struct Reply {
    ended @0 :List(UInt64);
  }
}

struct CompileDeliver {
  struct Request {
    loan @0 :UInt64;
    product @1 :Data;
    errorCode @2 :UInt16;
    # A `stoker::Code`, or 0 if there is a product.
    errorMessage @3 :Data;
  }
  struct Reply {}
}
