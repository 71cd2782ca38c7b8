@0xe3b58a41c6d7f092;

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("stoker::testing");

struct Echo {
  struct Request {
    text @0 :Text;
    # "hold" is never answered.
  }
  struct Reply {
    text @0 :Text;
  }
}
