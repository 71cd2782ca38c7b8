@0xb6e2a90c47d35f18;
# The compile pool. A job names its input files by digest, and the pool works out the cache key
# from the job itself, so a client cannot store a result under another job's key.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct CompileJob {
  # The fields of `stoker::compile::Job`, which describes them.
  toolchainKind @0 :Text;
  toolchainDigest @1 :Data;
  toolchainProgram @2 :Text;
  toolchainSearchPath @3 :Text;
  flags @4 :List(Text);
  forcedIncludes @5 :List(Text);
  linkArguments @6 :List(Text);
  sourcePath @7 :Text;
  sourceText @8 :Data;
  sourceDirectory @9 :Text;
  workingDirectory @10 :Text;
  headers @11 :Data;
  libraries @12 :Data;
}

struct CompileSubmit {
  # Answered when the job ends. An error means that the pool could not do the job, and that the
  # client should.
  struct Request {
    job @0 :CompileJob;
    priority @1 :UInt8;
    # A `stoker::BuildPriority`.
    share @2 :Text;
    # One user's requests with the same share count as one client's when turns are dealt.
    ticket @3 :UInt64;
    # Names this request, within its session, to `CompileCancel`.
  }
  struct Reply {
    union {
      missing @0 :List(Data);
      # Upload the inputs with these digests, then submit again.
      product @1 :Data;
      # As stored in the cache.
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
