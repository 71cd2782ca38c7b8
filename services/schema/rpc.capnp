@0xd4f1c7a25b83e619;
# The envelope of every call. A request and a reply are each two ZeroMQ frames: a header from this
# file, then a body. A method is a struct with nested `Request` and `Reply` structs, and is named
# on the wire by its type id. Schemas only grow: never rename a method or renumber a field.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::schema");

const protocolVersion :UInt16 = 1;
# Raised only for a change that an older daemon would misread. Daemons serve every older version.

struct RequestHeader {
  version @0 :UInt16;
  id @1 :UInt64;
  # Requests are numbered from 1. Over TCP, where there is no side socket, request 1 opens the
  # session.
  method @2 :UInt64;
  timeoutNanos @3 :UInt64;
  # How long the caller will wait, or 0 for no limit. It is a duration and not a deadline, because
  # hosts' clocks differ.
  descriptors @4 :UInt16;
  # How many descriptors were sent ahead on the side socket, tagged with this id.
  callerThread @5 :UInt32;
  calledAtNanos @6 :UInt64;
  senderThread @7 :UInt32;
  sentAtNanos @8 :UInt64;
  # These four are for traces. They give the thread that made the call and the thread that sent it,
  # and when each did so on the monotonic clock.
}

struct ReplyHeader {
  id @0 :UInt64;
  # 0 if the request's own header could not be read, or if this answers no request.
  errorCode @1 :UInt16;
  # A `stoker::Code`, or 0 for success. After an error the body is empty.
  errorMessage @2 :Text;
  descriptors @3 :UInt16;
  sessionEnded @4 :Bool;
  # The daemon holds nothing for this connection, and will serve only a new one.
}

struct Ping {
  struct Request {}
  struct Reply {}
}
