@0xd3b1f4a86c52e907;
# The checkpoint stager. A session is one writer, or a reader. A writer sends Open and Claim, then
# Acquire and Seal for each save. Paths are canonical, and are bytes since they need not be UTF-8.
# docs/checkpoints/internals.md describes the protocol.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct StagerItem {
  key @0 :Text;
  kind @1 :Text;
  dtype @2 :Text;
  shape @3 :List(Int64);
  offsets @4 :List(Int64);
  sizes @5 :List(Int64);
  device @6 :Text;
  perRank @7 :Bool;
  aliasOf @8 :Int64 = -1;
  path @9 :List(PathElement);
  holder @10 :Int64 = -1;
  optimizer @11 :Int64 = -1;

  struct PathElement {
    union {
      name @0 :Text;
      index @1 :Int64;
    }
  }
}

struct StagerPlan {
  layoutVersion @0 :UInt32;
  archive @1 :Bool;
  items @2 :List(StagerItem);
}

struct StagerSlot {
  # A slot of the stager's memory. Its memfd is attached to the same message.
  id @0 :UInt64;
  lockRefusal @1 :Text;
}

struct StagerDirectory {
  # A directory, or a prefix in an object store, as the job sees it.
  path @0 :Data;
  key @1 :Text;
  hasDescriptor @2 :Bool;
  # If this is set, the directory's descriptor is the first one attached to the message.
  umask @3 :Int32 = 63;
  # -1 if the directory's default access list decides.
  group @4 :Int64 = -1;
  account @5 :List(StagerOpen.Variable);
}

struct StagerTarget {
  # What a save becomes in storage.
  union {
    step @0 :Void;
    folder @1 :Void;
    file @2 :Data;
    # The file's name.
  }
  directory @3 :StagerDirectory;
  # The directory of steps, the folder itself, or the folder that holds the file.
}

struct StagerOutcome {
  # How a save ended.
  sequence @0 :UInt64;
  code @1 :UInt16;
  # A `stoker::Code`, or 0 if the save is durable.
  message @2 :Text;
  skipped @3 :Bool;
  # The save was left out by policy, which is not a failure.
}

struct StagerOpen {
  # Tells the stager which job and rank this session is. It touches no storage.
  struct Request {
    directory @0 :Data;
    # The directory of steps. It is absent if each save names a folder or a file.
    attempt @1 :Text;
    rank @2 :UInt32;
    worldSize @3 :UInt32;
    keep @4 :UInt64;
    keepEvery @5 :UInt64;
    skipWhenBehind @6 :Bool;
    slots @7 :UInt32;
    commitTimeoutSeconds @8 :Float64;
    retired9 @9 :List(Variable);
    protocol @10 :UInt32;
    # The version of this protocol. Each side refuses any version but its own.
  }
  struct Variable {
    name @0 :Data;
    value @1 :Data;
  }
  struct Reply {
    protocol @0 :UInt32;
    memoryBudget @1 :UInt64;
  }
}

struct StagerClaim {
  # Makes this session's attempt the directory's one writer. If its object store is away, the stager
  # answers at once and claims it later.
  struct Request {
    requiredId @0 :Text;
    # If given, the claim fails unless the directory still has this id.
    resume @1 :Bool;
    # The rank had a session before this one, and may have been reported gone.
    firstStep @2 :Int64 = -1;
    # If given, the claim fails if the directory holds this step or a higher one.
    directory @3 :StagerDirectory;
    seenUntil @4 :Int64 = -1;
    # The time of the newest change that the job has seen. It is -1 if the job has not looked.
  }
  struct Reply {
    directoryId @0 :Text;
    seenUntil @1 :Int64;
    warning @2 :Text;
  }
}

struct StagerRewind {
  # Makes a stored step the one that later restores take, even though higher ones exist. The session
  # must have claimed the directory.
  struct Request {
    step @0 :Int64;
    notBefore @1 :UInt64;
    # A time that is later than every save of the job that is still being written.
  }
  struct Reply {
    at @0 :UInt64;
  }
}

struct StagerRecover {
  # Commits the steps whose parts are all durable, unless a job is saving in the directory.
  struct Request {
    directory @0 :StagerDirectory;
  }
  struct Reply {}
}

struct StagerReserve {
  # Makes slots ahead of need, as far as the budget allows. Answers once they are ready.
  struct Request {
    size @0 :UInt64;
    directoryKey @1 :Text;
    # If the directory exists, the slots that a dead job left for it are taken over.
    belowPeak @2 :UInt64;
    # How far the job's memory is now below its peak. The stager leaves that much free, since the
    # job will need it again.
  }
  struct Reply {
    slots @0 :List(StagerSlot);
  }
}

struct StagerAcquire {
  # Asks for a slot to copy one save into.
  struct Request {
    sequence @0 :UInt64;
    step @1 :Int64;
    size @2 :UInt64;
    label @3 :Data;
    # What messages call the save.
    pending @4 :List(UInt64);
    # The saves whose outcomes the client lacks. The stager forgets the others.
    belowPeak @5 :UInt64;
    account @6 :List(StagerOpen.Variable);
    # The job's credentials for its object store, as they are now.
    writesThrough @7 :Bool;
    # The client wants no slot.
  }
  struct Reply {
    union {
      claimFirst @0 :Void;
      skipped @1 :Text;
      slot @2 :StagerSlot;
      writeThrough @5 :Text;
      # Why there is no slot. The client sends its file through a small buffer instead.
    }
    heldSlots @3 :List(UInt64);
    outcomes @4 :List(StagerOutcome);
    warnings @6 :List(Text);
    overdue @7 :StagerOutcome;
    # Set once storage is more than the job's timeout behind.
  }
}

struct StagerSeal {
  # Says that the slot is filled. From here on the save survives the trainer's death.
  struct Request {
    sequence @0 :UInt64;
    step @1 :Int64;
    savedAt @2 :UInt64;
    directoryId @3 :Text;
    retired4 @4 :Data;
    durable @5 :Bool;
    plan @6 :StagerPlan;
    # The plan is left out if it is the same as in this session's previous save.
    valueSizes @7 :List(UInt64);
    structureSize @8 :UInt64;
    slot @9 :UInt64;
    resubmitted @10 :Bool;
    # The slot came from an earlier session, and its memfd is attached. With none attached, the
    # part had been written and only its commit is awaited.
    checksums @11 :List(Int64);
    # The CRC-32 of each of the plan's tensors, or -1 where the client has not worked it out.
    target @12 :StagerTarget;
    stamp @13 :UInt64;
    # The stamp that a resubmitted slot must still carry, which shows that it has not been reused.
    writesThrough @14 :Bool;
    # A socket and a buffer are attached in place of a slot, as stream_buffer.h describes.
  }
  struct Reply {}
}

struct StagerAbort {
  # Gives up a save that was not sealed, and tells the other ranks.
  struct Request {
    sequence @0 :UInt64;
    step @1 :Int64;
    retired2 @2 :Data;
    reason @3 :Text;
    target @4 :StagerTarget;
    # The target is left out if its directory does not exist.
  }
  struct Reply {}
}

struct StagerWait {
  struct Request {
    pending @0 :List(UInt64);
    until @1 :UInt64;
    # The save to wait for, which is sent to storage if it was in memory only. 0 answers at once.
    account @2 :List(StagerOpen.Variable);
  }
  struct Reply {
    outcomes @0 :List(StagerOutcome);
    warnings @1 :List(Text);
  }
}

struct StagerClose {
  struct Request {
    keepSnapshot @0 :Bool;
    # A pipe may be attached. A byte on it says that the job has succeeded after all.
  }
  struct Reply {}
}

struct StagerSettle {
  # Answers once the writes queued at or under a path have ended.
  struct Request {
    path @0 :Data;
    directoryKey @1 :Text;
    account @2 :List(StagerOpen.Variable);
    # Credentials to write the steps of a dead job with, if its own no longer work.
  }
  struct Reply {}
}

struct StagerFlush {
  # Writes every job's newest step, trying for `stop_timeout`. It fails, naming the steps, if any
  # is still only in memory.
  struct Request {
    isFinal @0 :Bool;
    # The stager will be stopped whatever the answer is, so when it stops it need not spend as long
    # on a second try.
  }
  struct Reply {}
}

struct StagerList {
  # The parts in memory of a directory's steps, or of a folder. This host's are found by the key,
  # and other hosts' by the path. The client checks the directory's id.
  struct Request {
    path @0 :Data;
    directoryKey @1 :Text;
  }
  struct Reply {
    parts @0 :List(Part);
  }
  struct Part {
    attempt @0 :Text;
    sequence @1 :UInt64;
    step @2 :Int64;
    worldSize @3 :UInt32;
    savedAt @4 :UInt64;
    retired5 @5 :Data;
    aheadOfStorage @6 :Bool;
    # Neither it nor a later save has been committed.
    rank @7 :UInt32;
    atPeer @8 :Bool;
    # The part is in the memory of this stager's peer, and `StagerRead` fetches it.
    directoryId @9 :Text;
    hasDiverged @10 :Bool;
  }
}

struct StagerBorrow {
  # Gives the client the memfd that holds a part. The stager does not reuse that slot until
  # `StagerReturn`, or the end of the session.
  struct Request {
    attempt @0 :Text;
    sequence @1 :UInt64;
    rank @2 :UInt32;
  }
  struct Reply {
    index @0 :Data;
    # The part's index, in the same form as in storage.
  }
}

struct StagerReturn {
  struct Request {
    attempt @0 :Text;
    sequence @1 :UInt64;
  }
  struct Reply {}
}

struct StagerRead {
  # Copies bytes from a part in memory. When a client on this host asks, the stager forwards the
  # request to its peer.
  struct Request {
    attempt @0 :Text;
    sequence @1 :UInt64;
    rank @2 :UInt32;
    offset @3 :UInt64;
    size @4 :UInt32;
    # A size of 0 asks for the part's index, which must be read before any of its bytes.
  }
  struct Reply {
    bytes @0 :Data;
  }
}

struct StagerSnapshot {
  # All that it takes to make a sealed save again from the bytes of its slot.
  writer @0 :StagerOpen.Request;
  save @1 :StagerSeal.Request;
  retired2 @2 :UInt64;
  pid @3 :Int32;
  # The trainer's pid, which the next stager on the same host needs after a handover.
  seenUntil @4 :Int64 = -1;
  firstStep @5 :Int64 = -1;
  # These are the terms of the job's claim.
}

# The remaining methods are sent by another stager, which keeps replicas of its snapshots in this
# one's memory.

struct StagerReplicate {
  struct Request {
    snapshot @0 :StagerSnapshot;
    size @1 :UInt64;
    fileChecksum @2 :UInt32;
  }
  struct Reply {
    ticket @0 :UInt64;
    # This is 0 while memory for the replica is still being allocated, and the sender should ask
    # again.
  }
}

struct StagerAppend {
  # Sends the next bytes of a replica. The last such request is answered once the replica has passed
  # its checksum.
  struct Request {
    ticket @0 :UInt64;
    offset @1 :UInt64;
    bytes @2 :Data;
  }
  struct Reply {}
}

struct StagerSync {
  # The sender repeats this every second. Any replicas of its session that it no longer lists are
  # dropped.
  struct Request {
    origin @0 :UInt64;
    # A random number that identifies the sender, so that a stager can tell when it has been made
    # its own peer.
    rings @1 :List(Ring);
  }
  struct Reply {
    newest @0 :List(UInt64);
    # For each ring, when the newest replica was saved, or 0.
  }
  struct Ring {
    directory @0 :Data;
    directoryId @1 :Text;
    rank @2 :UInt32;
    committedAt @3 :UInt64;
    # When the newest save that is in storage was saved.
  }
}
