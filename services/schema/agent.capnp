@0xb3a726fe60a1f5c4;
# The device agent. A session opens one device, and all that it holds there is freed when it ends.
# Launches are not requests. They go through the shared memory that
# services/contracts/device/launch_queue.h describes.
#
# Buffers and kernels are named by handles, which carry the generation of the `AgentOpen` that made
# them and are never reused. A handle that was freed, or is another session's, is `InvalidArgument`.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct AgentDevice {
  name @0 :Text;
  model @1 :Text;
  uuid @2 :Text;
  target @3 :Text;
  memoryKind @4 :MemoryKind;
  memoryBytes @5 :UInt64;
  computeUnits @6 :UInt32;
  driverVersion @7 :UInt32;
  maxGrid @8 :List(UInt32);
  maxBlock @9 :List(UInt32);
  maxBlockThreads @10 :UInt32;
  maxSharedBytes @11 :UInt32;
  lost @12 :Text;
  clients @13 :UInt32;
  reservedBytes @14 :UInt64;
  faults @15 :UInt64;
  lastFault @16 :Text;
  instructionSet @17 :Text;
  # The instruction set of the agent's host, as -march names it.
  emulated @18 :Bool;

  enum MemoryKind {
    host @0;
    cuda @1;
  }
}

struct AgentLayout {
  # The element type, in DLPack's terms, and the shape of a dense row-major tensor.
  code @0 :UInt8;
  bits @1 :UInt8;
  lanes @2 :UInt16;
  shape @3 :List(Int64);
}

struct AgentBuffer {
  # A reply that holds one also carries the descriptor of its segment.
  handle @0 :UInt64;
  segment @1 :UInt64;
  segmentBytes @2 :UInt64;
  offset @3 :UInt64;
}

struct AgentList {
  struct Request {}
  struct Reply {
    devices @0 :List(AgentDevice);
    absent @1 :List(Absent);
    published @2 :List(Published);
  }
  struct Absent {
    backend @0 :Text;
    reason @1 :Text;
  }
  struct Published {
    name @0 :Text;
    device @1 :Text;
    layout @2 :AgentLayout;
  }
}

struct AgentOpen {
  struct Request {
    device @0 :Text;
    queueVersion @1 :UInt32;
    debug @2 :Bool;
    memoryQuota @3 :UInt64 = 0xffffffffffffffff;
  }
  struct Reply {
    # Carries the descriptor of the launch queue.
    device @0 :AgentDevice;
    launchTimeoutMillis @1 :UInt32;
  }
}

struct AgentClose {
  struct Request {}
  struct Reply {}
}

struct AgentAllocate {
  struct Request {
    bytes @0 :UInt64;
    label @1 :Text;
  }
  struct Reply {
    buffer @0 :AgentBuffer;
    releasedSegments @1 :List(UInt64);
  }
}

struct AgentFree {
  # Frees buffers and kernels. The client must first make sure that no queued launch uses them.
  struct Request {
    buffers @0 :List(UInt64);
    kernels @1 :List(UInt64);
    emptyCache @2 :Bool;
  }
  struct Reply {
    releasedSegments @0 :List(UInt64);
    # Their memory returns to the system once the client unmaps them.
  }
}

struct AgentMemoryStats {
  struct Request {}
  struct Reply {
    allocatedBytes @0 :UInt64;
    peakAllocatedBytes @1 :UInt64;
    reservedBytes @2 :UInt64;
    quotaBytes @3 :UInt64;
    buffers @4 :UInt64;
    allocations @5 :UInt64;
    cacheHits @6 :UInt64;
    history @7 :List(Record);
  }
  struct Record {
    action @0 :Text;
    bytes @1 :UInt64;
    buffer @2 :UInt64;
    label @3 :Text;
    nanos @4 :UInt64;
  }
}

struct AgentAddKernel {
  # The agent keeps the binary, and gives it to each of the session's executors.
  struct Request {
    name @0 :Text;
    entry @1 :Text;
    binary @2 :Data;
    parameters @3 :List(Parameter);
    # One for each word of a launch, as `StokerParameter` in stoker/backend.h.
    hasLines @4 :Bool;
    # Whether the binary has debug information by which the client can name the line of a crash.
  }
  struct Reply {
    handle @0 :UInt64;
  }
  struct Parameter {
    kind @0 :Kind;
    bytes @1 :UInt8;
  }
  enum Kind {
    integer @0;
    float @1;
    pointer @2;
    structStart @3;
    structRest @4;
  }
}

struct AgentStartStream {
  struct Request {
    index @0 :UInt32;
  }
  struct Reply {}
}

struct AgentRecover {
  # The client sends this when it sees the queue's `faulted` flag, and submits nothing until the
  # reply. The agent drops every queued command and binds a new executor.
  struct Request {}
  struct Reply {
    code @0 :UInt16;
    # The `stoker::Code` of the fault.
    message @1 :Text;
    binary @2 :Data;
    # The binary in which the crash happened, if it has lines. The agent does not parse it.
    frames @3 :List(UInt64);
    # The addresses in that binary of the calls that were in progress, innermost first.
  }
}

struct AgentStage {
  # The first half of publishing. The reply carries the descriptor of memory for the client to
  # fill. It replaces whatever the session had staged.
  struct Request {
    name @0 :Text;
    layout @1 :AgentLayout;
    weights @2 :Bool;
    # Whether these are a model's weights, which only `AgentModelWeights` can find. The name is then
    # the digest of the bytes, in hexadecimal.
  }
  struct Reply {
    segmentBytes @0 :UInt64;
  }
}

struct AgentPublish {
  # Seals what was staged, and puts it under its name.
  struct Request {}
  struct Reply {}
}

struct AgentAttach {
  # Maps published tensors into this session. If any name fails, none is attached.
  struct Request {
    names @0 :List(Text);
    # There may be no more names than a reply can carry descriptors.
  }
  struct Reply {
    tensors @0 :List(Attached);
  }
  struct Attached {
    buffer @0 :AgentBuffer;
    layout @1 :AgentLayout;
  }
}

struct AgentUnpublish {
  struct Request {
    name @0 :Text;
  }
  struct Reply {}
}

struct AgentOpenModel {
  # Makes an empty model, which `AgentFree` frees as it does a kernel. `AgentModelFile` and
  # `AgentModelWeights` fill it, and then it is run through the launch queue.
  struct Request {
    name @0 :Text;
    isOnnx @1 :Bool;
  }
  struct Reply {
    handle @0 :UInt64;
    processor @1 :Text;
    # The agent's machine and its vector extensions, in AOTInductor's words: "x86_64 AVX2".
  }
}

struct AgentModelFile {
  # Appends to one of the model's files.
  struct Request {
    model @0 :UInt64;
    name @1 :Text;
    data @2 :Data;
  }
  struct Reply {}
}

struct AgentModelWeights {
  # Gives the model those of the named weights that the device has.
  struct Request {
    model @0 :UInt64;
    names @1 :List(Text);
  }
  struct Reply {
    segments @0 :List(UInt64);
    # For each name, the segment that holds those weights, or 0 if the device lacks them.
  }
}

struct AgentHold {
  # Takes the device for this session alone, until `AgentRelease`. It is answered once no other
  # session's kernel runs there.
  struct Request {}
  struct Reply {}
}

struct AgentRelease {
  struct Request {}
  struct Reply {}
}

# A client on another host gets no descriptors. `AgentRelay`, `AgentWrite` and `AgentRead` stand in
# for its shared memory.

struct AgentRelay {
  # Appends to the launch queue. Answered once a stream has got further than the client knows, the
  # executor has ended, or the session's next `AgentRelay` has come.
  struct Request {
    streams @0 :List(Stream);
  }
  struct Reply {
    completed @0 :List(UInt64);
    faulted @1 :Bool;
    events @2 :List(Event);
    # The events that the newly completed commands recorded.
    loadError @3 :Text;
    # This and the rest are the outcome of a newly completed load.
    loadBlockThreads @4 :UInt32;
    loadSharedBytes @5 :UInt32;
    loadBlock @6 :List(UInt32);
    loadBoundPointers @7 :UInt32;
    loadBoundAlignment @8 :UInt64;
    loadBoundBytes @9 :UInt64;
    loadSignature @10 :Text;
  }
  struct Stream {
    completed @0 :UInt64;
    submitted @1 :UInt64;
    commands @2 :List(Data);
    # The newest of the submitted commands, each as the bytes that it has in a launch queue of the
    # version given to `AgentOpen`.
  }
  struct Event {
    slot @0 :UInt32;
    nanos @1 :Int64;
  }
}

struct AgentRange {
  segment @0 :UInt64;
  # Segment 0 means the memory that `AgentStage` made for publishing.
  offset @1 :UInt64;
  bytes @2 :UInt64;
}

struct AgentWrite {
  struct Request {
    range @0 :AgentRange;
    data @1 :Data;
    # If this is empty, the range is filled with zeros.
  }
  struct Reply {}
}

struct AgentRead {
  struct Request {
    range @0 :AgentRange;
  }
  struct Reply {
    data @0 :Data;
  }
}
