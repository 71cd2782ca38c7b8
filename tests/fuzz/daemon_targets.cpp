// The RPC envelope and the daemons' handlers, each on a real server within this process.
#include <algorithm>
#include <thread>

#include "cache_service/service.h"
#include "checkpoint_stager/stager_service.h"
#include "compile_worker/service.h"
#include "device_agent/agent_service.h"
#include "services/contracts/cache/packing.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/host/config.h"
#include "services/schema/agent.capnp.h"
#include "services/schema/cache.capnp.h"
#include "services/schema/compile.capnp.h"
#include "services/schema/rpc.capnp.h"
#include "services/schema/stager.capnp.h"
#include "tests/fuzz/call_script.h"
#include "tests/fuzz/inert_launcher.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using namespace schema;

/// A service as the shell would run it, but with no port, no signals and no children.
class RunningService {
 public:
  /// `methods` must be all that it serves.
  RunningService(Daemon daemon, std::unique_ptr<host::Service> service,
                 const std::vector<Method>& methods, std::map<std::string, std::string> flags)
      : home_(must(Home::find(fresh_folder(methods.front().name())))),
        endpoint_(home_.endpoint(daemon)),
        service_(std::move(service)) {
    host::Settings settings;
    service_->declare(settings);
    must(host::load_config(settings, {daemon, home_.config_file(), false, std::move(flags)}));
    must(home_.create());
    const std::vector<std::string> built_in = server_.method_names();
    must(service_->start(context_));
    for (const std::string& name : server_.method_names()) {
      expect(
          std::ranges::count(built_in, name) + std::ranges::count(methods, name, &Method::name) > 0,
          name + " is among the methods to fuzz");
    }
    must(server_.listen(endpoint_));
    thread_ = std::jthread([this] { loop_->run(); });
  }
  ~RunningService() {
    loop_->post([this] { service_->drain([this] { loop_->stop(); }); });
  }

  const rpc::Endpoint& endpoint() const { return endpoint_; }

 private:
  Home home_;
  rpc::Endpoint endpoint_;
  SystemClock clock_;
  host::Metrics metrics_;
  std::unique_ptr<EventLoop> loop_ = must(EventLoop::create());
  rpc::Server server_{*loop_};
  host::Context context_{*loop_,
                         server_,
                         metrics_,
                         local_file_system(),
                         inert_launcher(),
                         clock_,
                         home_,
                         {.home = home_.root(), .autostart = false},
                         true};
  std::unique_ptr<host::Service> service_;
  std::jthread thread_;
};

template <class... Schemas>
std::vector<Method> methods_of() {
  return {Method::of<Schemas>()...};
}

/// Reads every field of a request, as a handler may once the server has passed it.
class ReadingService final : public host::Service {
 public:
  void declare(host::Settings& /*settings*/) override {}
  Status start(const host::Context& context) override {
    context.server.handle<StagerReplicate>([](const rpc::Call<StagerReplicate>& call) {
      expect(kj::str(call.request()).size() > 0 && call.deadline().remaining() >= 0s,
             "a request can be read");
      call.reply();
    });
    return {};
  }
};

/// Frames, each behind its length.
bool envelope(std::string_view input) {
  static const RunningService server(Daemon::kStager, std::make_unique<ReadingService>(),
                                     methods_of<StagerReplicate>(), {});
  std::vector<std::string> frames;
  cache::Unpacker in(input);
  do {
    const std::size_t size = in.number<std::uint16_t>();
    frames.emplace_back(in.raw(std::min(size, in.rest_size())));
  } while (!in.at_end());
  return send_frames(server.endpoint(), frames);
}

std::string envelope_seed() {
  rpc::Outgoing<RequestHeader> header;
  header->setVersion(PROTOCOL_VERSION);
  header->setId(1);
  header->setMethod(capnp::typeId<StagerReplicate>());
  rpc::Outgoing<StagerReplicate::Request> body;
  expect(decode_text(R"((snapshot = (writer = (directory = "d"), save = (
      target = (directory = (account = [(name = "n")])),
      valueSizes = [1], plan = (items = [(key = "k", shape = [2], path = [(name = "p")])])))))",
                     body.get()),
         "the seed is a request");
  cache::Packer out;
  for (const rpc::Payload& frame : {must(header.pack()), must(body.pack())}) {
    const auto bytes = frame.words.asChars();
    out.number(static_cast<std::uint16_t>(bytes.size())).raw({bytes.begin(), bytes.size()});
  }
  return out.take();
}

/// Opening a store is slow, so one serves every input and is emptied before each.
bool cache_daemon(std::string_view input) {
  const auto methods =
      methods_of<CacheGet, CacheContains, CachePut, CacheLease, CacheRenew, CacheRelease,
                 CacheStats, CacheList, CacheSweep, CacheSync, CacheExplain>();
  const auto script = CallScript::parse(input, methods);
  if (!script) {
    return false;
  }
  static const RunningService cache(Daemon::kCache, cache::make_service(), methods,
                                    {{"size_cap", "16 MiB"}});
  CallScript::parse("CacheSweep (action = clearPinnedToo)", methods)
      ->play(cache.endpoint(), scratch(), {});
  return script->play(cache.endpoint(), scratch(), {});
}

std::string literal(std::string_view bytes) { return "0x\"" + to_hex(bytes_of(bytes)) + "\""; }

bool compile_daemon(std::string_view input) {
  const auto methods = methods_of<CompileSubmit, CompileUpload, CompileCancel, CompileBorrow,
                                  CompileFetch, CompileRenew, CompileDeliver>();
  const auto script = CallScript::parse(input, methods);
  if (!script) {
    return false;
  }
  const Path folder = fresh_folder("files");
  write_file(folder / "gcc", "\177ELF");
  std::filesystem::permissions(folder / "gcc", std::filesystem::perms::owner_all);
  const auto gcc =
      must(compile::identify_gcc(inert_launcher(), compile::Memo({}), folder / "gcc", ""));
  const std::string manifest = compile::pack_manifest({{"a/x.h", Digest::of("int x;")}});
  const RunningService pool(Daemon::kCompile, compile::make_service(), methods,
                            {{"workers", "1"}, {"queue_limit", "2"}});
  return script->play(pool.endpoint(), folder,
                      {{"gcc", literal(text_of(gcc.name.digest.bytes))},
                       {"manifest", literal(manifest)},
                       {"tree", literal(text_of(Digest::of(manifest).bytes))}});
}

bool stager_daemon(std::string_view input) {
  const auto methods =
      methods_of<StagerOpen, StagerClaim, StagerReserve, StagerAcquire, StagerSeal, StagerAbort,
                 StagerWait, StagerClose, StagerSettle, StagerList, StagerBorrow, StagerReturn,
                 StagerRead, StagerReplicate, StagerAppend, StagerSync, StagerRewind, StagerRecover,
                 StagerFlush>();
  const auto script = CallScript::parse(input, methods);
  if (!script) {
    return false;
  }
  const Path folder = fresh_folder("files");
  must(local_file_system().make_directories(folder / "run"));  // A client makes its directory.
  const RunningService stager(Daemon::kStager, checkpoint::make_stager_service(), methods,
                              {{"memory_budget", "16 MiB"}});
  return script->play(stager.endpoint(), folder, {});
}

bool agent_daemon(std::string_view input) {
  const auto methods =
      methods_of<AgentList, AgentOpen, AgentClose, AgentAllocate, AgentFree, AgentMemoryStats,
                 AgentAddKernel, AgentStartStream, AgentRecover, AgentStage, AgentPublish,
                 AgentAttach, AgentUnpublish, AgentHold, AgentRelease, AgentRelay, AgentWrite,
                 AgentRead, AgentOpenModel, AgentModelFile, AgentModelWeights>();
  const auto script = CallScript::parse(input, methods);
  if (!script) {
    return false;
  }
  // No executor runs, so nothing looks inside that folder.
  const RunningService agent(Daemon::kAgent, agent::make_agent_service(), methods,
                             {{"memory_limit", "64 MiB"}, {"libtorch", "/nonexistent"}});
  return script->play(agent.endpoint(), scratch(), {});
}

}  // namespace

std::vector<Target> daemon_targets() {
  return {{"envelope", envelope, envelope_seed},
          {"cache", cache_daemon},
          {"compile", compile_daemon},
          {"stager", stager_daemon},
          {"agent", agent_daemon}};
}

}  // namespace stoker::fuzz
