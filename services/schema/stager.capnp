@0xd3b1f4a86c52e907;
# The checkpoint stager's methods. A session belongs to one rank that saves, or to a reader. A rank
# sends Open and Claim, and then Acquire and Seal for each save. docs/checkpoints/internals.md
# describes the protocol and defines its nouns.
#
# Paths are canonical, and are bytes since they need not be UTF-8. Sizes are in bytes, and times are
# in nanoseconds since 1970. A number that may be absent is -1 when it is. A field named `retired`
# is no longer used, and only keeps its ordinal taken.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

struct StagerItem {
  # One tensor's piece, or one value. The fields are those of `Item` in item.h.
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
  loadsAs @12 :Text;

  struct PathElement {
    union {
      name @0 :Text;
      index @1 :Int64;
    }
  }
}

struct StagerPlan {
  # The items of one rank, from which both sides compute the same layout of its file.
  layoutVersion @0 :UInt32;
  archive @1 :Bool;
  # The file is one `torch.save` archive, and not a series of DCP records.
  items @2 :List(StagerItem);
  plain @3 :Bool;
  # The file is the items' bytes end to end, with no framing.
}

struct StagerSlot {
  # A slot of the stager's memory. Its memfd is attached to the same message.
  id @0 :UInt64;
  lockRefusal @1 :Text;
  # Why the slot could not be locked in RAM. It is empty if the slot is locked.
}

struct StagerDirectory {
  # A directory, or a prefix in an object store, as the job sees it.
  path @0 :Data;
  key @1 :Text;
  # The directory's identity on this host, as `DirectoryView` defines it.
  hasDescriptor @2 :Bool;
  # If set, the directory's descriptor is the first that is attached to the message.
  umask @3 :Int32 = 63;
  # -1 if the directory's default access list decides.
  group @4 :Int64 = -1;
  # The group that new files get, or -1 if the directory gives them its own.
  account @5 :List(StagerOpen.Variable);
  # The job's endpoint and credentials, for an object store.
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
  # The error's code, or 0 if the save is durable.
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
    jobId @11 :Data;
    jobName @12 :Data;
    # These only label the job in the log and the metrics. The id is that of its `stoker run`.
    keepBest @13 :UInt64;
    metric @14 :Data;
    prefersHigh @15 :Bool;
    # How the job ranks its steps. `metric` is absent if it does not.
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
  # Makes this session's attempt the directory's only writer. If the directory's object store is
  # away, the stager answers with success and makes the claim later.
  struct Request {
    requiredId @0 :Text;
    # If given, the claim fails unless the directory still has this id.
    resume @1 :Bool;
    # The rank has claimed before, in a session whose end other nodes may have been told of.
    firstStep @2 :Int64 = -1;
    # If given, the claim fails if the directory holds this step or a higher one.
    directory @3 :StagerDirectory;
    seenUntil @4 :Int64 = -1;
    # The time of the newest change that the job has seen. It is -1 if the job has not looked.
  }
  struct Reply {
    # During an outage the id may be empty, and `seenUntil` may be -1.
    directoryId @0 :Text;
    seenUntil @1 :Int64;
    warning @2 :Text;
  }
}

struct StagerRewind {
  # Records in the directory that a stored step is now the newest. The session must have a claim.
  struct Request {
    step @0 :Int64;
    notBefore @1 :UInt64;
    # The earliest time that the rewind may have. It is later than that of every save of the job
    # that is still on its way to storage.
  }
  struct Reply {
    at @0 :UInt64;
    # The time that the rewind was given.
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
    # The directory's identity, if it exists. The slots that a dead job left for it are taken over.
    belowPeak @2 :UInt64;
    # How far the job's memory is now below its peak. The stager leaves that much free, since the
    # job will need it again.
    memoryNode @3 :Int32 = -1;
    # The NUMA node on which to make the slots, which is that of the rank's GPU, or -1 for any.
  }
  struct Reply {
    slots @0 :List(StagerSlot);
  }
}

struct StagerAcquire {
  # Asks for a slot for one save. The answer may wait until storage has freed one.
  struct Request {
    sequence @0 :UInt64;
    step @1 :Int64;
    size @2 :UInt64;
    label @3 :Data;
    # What messages call the save.
    pending @4 :List(UInt64);
    # The sequence numbers of the saves whose outcomes the client lacks. The stager forgets the
    # others.
    belowPeak @5 :UInt64;
    account @6 :List(StagerOpen.Variable);
    # The job's credentials for its object store, as they are now.
    writesThrough @7 :Bool;
    # The client wants no slot, and will send its file through a small buffer.
    memoryNode @8 :Int32 = -1;
  }
  struct Reply {
    union {
      claimFirst @0 :Void;
      # The session has no valid claim. The client sends Claim, and then asks again.
      skipped @1 :Text;
      # Why this save is skipped.
      slot @2 :StagerSlot;
      writeThrough @5 :Text;
      # Why there is no slot. The client sends its file through a small buffer instead.
    }
    heldSlots @3 :List(UInt64);
    # The ids of all the rank's slots. The client unmaps any others.
    outcomes @4 :List(StagerOutcome);
    warnings @6 :List(Text);
    overdue @7 :StagerOutcome;
    # Set once no step has reached storage for longer than the job's commit timeout.
  }
}

struct StagerSeal {
  # Hands a filled slot to the stager. Once this is answered, the save outlives its trainer. A
  # repeat for the same save is ignored.
  struct Request {
    sequence @0 :UInt64;
    step @1 :Int64;
    savedAt @2 :UInt64;
    directoryId @3 :Text;
    retired4 @4 :Data;
    durable @5 :Bool;
    # If false, the step stays in memory only, until something sends it to storage.
    plan @6 :StagerPlan;
    # It is absent if it is the same as the last that this session sent.
    valueSizes @7 :List(UInt64);
    structureSize @8 :UInt64;
    slot @9 :UInt64;
    resubmitted @10 :Bool;
    # The save was begun in an earlier session, and its slot's memfd is attached. If none is, the
    # slot is gone, and the save can commit only if its part had been written.
    checksums @11 :List(Int64);
    # The CRC-32 of each of the plan's tensors, or -1 where the client has not worked it out.
    target @12 :StagerTarget;
    stamp @13 :UInt64;
    # The stamp that a resubmitted slot must have, to show that it still holds this save.
    writesThrough @14 :Bool;
    # A socket and a buffer are attached in place of a slot, as stream_buffer.h describes.
    quality @15 :Data;
    # The step's metrics, as `encode_quality` writes them.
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
    # It is absent in a job of one rank, and if the directory does not exist.
  }
  struct Reply {}
}

struct StagerWait {
  # Fetches the outcomes of saves, after waiting for one of them to end.
  struct Request {
    pending @0 :List(UInt64);
    # The sequence numbers of the saves whose outcomes the client lacks.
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
  # Ends the rank's session. It is answered once the work queued for its directory has been done.
  struct Request {
    keepSnapshot @0 :Bool;
    # Keeps the rank's slots for a restart. A pipe may be attached, and a byte on it later says that
    # the job has succeeded after all.
  }
  struct Reply {}
}

struct StagerSettle {
  # Answers once the writes that are queued at or under a path have ended, here and at the peer. It
  # first queues what dead jobs left in memory for that directory.
  struct Request {
    path @0 :Data;
    directoryKey @1 :Text;
    account @2 :List(StagerOpen.Variable);
    # Credentials to write the steps of a dead job with, if its own no longer work.
    forRestart @3 :Bool;
    # Answers at once if the writes are all of one job that has gone, and its steps are whole in
    # this node's memory.
  }
  struct Reply {
    predecessor @0 :Text;
    # That job's attempt, if the answer did not wait.
  }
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
  # Lists the parts in memory, here and at the peer, that belong to a directory's steps or to a lone
  # folder. This host's parts are found by the directory's identity, which is `directoryKey`, and
  # other hosts' by its path. The client must check each part's `directoryId`.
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
    # Judged by this rank's part alone.
    isLeftBehind @11 :Bool;
    # It is meant for storage, and its rank has gone, so its job will not hear if the write fails.
    quality @12 :Data;
    hasFailed @13 :Bool;
    # Its write has failed, and will not be tried again.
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
  # Ends this session's loans of the parts of one save.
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
  # Describes a sealed save, so that another stager can rebuild it from the bytes of its slot.
  writer @0 :StagerOpen.Request;
  save @1 :StagerSeal.Request;
  retired2 @2 :UInt64;
  pid @3 :Int32;
  # The trainer's process id, by which the next stager on this host notices its death.
  seenUntil @4 :Int64 = -1;
  firstStep @5 :Int64 = -1;
  # This and `seenUntil` are the terms of the job's claim, as in StagerClaim.
}

# The remaining methods are sent by another stager, which keeps replicas of its snapshots in this
# one's memory.

struct StagerReplicate {
  # Announces a replica, whose bytes then follow by Append.
  struct Request {
    snapshot @0 :StagerSnapshot;
    size @1 :UInt64;
    fileChecksum @2 :UInt32;
  }
  struct Reply {
    ticket @0 :UInt64;
    # Names the replica in Append. It is 0 while no slot is ready, and the sender must ask again.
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
    # The time of the ring's newest save that is in storage. Replicas up to then need no writing.
  }
}
