#include "services/contracts/checkpoint/wire.h"

#include "services/contracts/job/stored_job.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

kj::ArrayPtr<const int64_t> array(const Shape& shape) { return {shape.data(), shape.size()}; }

Shape read_shape(capnp::List<int64_t>::Reader list) {
  Shape shape;
  shape.reserve(list.size());
  for (const int64_t size : list) {
    shape.push_back(size);
  }
  return shape;
}

void write_item(const Item& item, schema::StagerItem::Builder out) {
  out.setKey({item.key.c_str(), item.key.size()});
  out.setKind(std::string(to_string(item.kind)));
  out.setPerRank(item.per_rank);
  if (item.is_tensor()) {
    out.setDtype(std::string(item.dtype->name));
    out.setShape(array(item.shape));
    out.setOffsets(array(item.piece.offsets));
    out.setSizes(array(item.piece.sizes));
    out.setDevice(item.device);
    if (!item.loads_as.empty()) {
      out.setLoadsAs(item.loads_as);
    }
  }
  out.setHolder(or_minus_one(item.holder));
  out.setAliasOf(or_minus_one(item.alias_of));
  out.setOptimizer(or_minus_one(item.optimizer));
  auto path = out.initPath(static_cast<unsigned>(item.path.size()));
  for (unsigned i = 0; i < path.size(); ++i) {
    if (const auto* name = std::get_if<std::string>(&item.path[i])) {
      path[i].setName({name->c_str(), name->size()});
    } else {
      path[i].setIndex(std::get<int64_t>(item.path[i]));
    }
  }
}

Result<Item> read_item(schema::StagerItem::Reader in) {
  Item item{.key = std::string(rpc::view(in.getKey())), .per_rank = in.getPerRank()};
  STOKER_ASSIGN(item.kind, parse_kind(rpc::view(in.getKind())));
  if (item.is_tensor()) {
    item.dtype = find_dtype(rpc::view(in.getDtype()));
    item.shape = read_shape(in.getShape());
    item.piece = {read_shape(in.getOffsets()), read_shape(in.getSizes())};
    item.device = rpc::view(in.getDevice());
    item.loads_as = rpc::view(in.getLoadsAs());
  }
  item.holder = unless_negative<uint32_t>(in.getHolder());
  item.alias_of = unless_negative<uint32_t>(in.getAliasOf());
  item.optimizer = unless_negative<uint32_t>(in.getOptimizer());
  for (const auto element : in.getPath()) {
    if (element.isName()) {
      item.path.emplace_back(std::string(rpc::view(element.getName())));
    } else if (element.isIndex()) {
      item.path.emplace_back(element.getIndex());
    }
  }
  return item;
}

}  // namespace

Status check_protocol(uint32_t other_version) {
  if (other_version != kProtocolVersion) {
    return fail(Code::kUnsupported,
                "the job and the stager are of different releases; run `stoker down`, so that a "
                "stager of the job's release starts, or upgrade the older one");
  }
  return {};
}

void write_options(const WriterOptions& options, schema::StagerOpen::Request::Builder out) {
  out.setProtocol(kProtocolVersion);
  if (options.directory) {
    out.setDirectory(rpc::data(options.directory->native()));
  }
  out.setAttempt(options.attempt);
  out.setJobId(rpc::data(options.job.id));
  out.setJobName(rpc::data(options.job.name));
  out.setRank(options.rank);
  out.setWorldSize(options.world_size);
  out.setKeep(options.keep);
  out.setKeepEvery(options.keep_every);
  out.setKeepBest(options.keep_best);
  if (options.ranking) {
    out.setMetric(rpc::data(options.ranking->metric));
    out.setPrefersHigh(options.ranking->prefers_high);
  }
  out.setSkipWhenBehind(options.skip_when_behind);
  out.setSlots(options.slots);
  out.setCommitTimeoutSeconds(to_seconds(options.commit_timeout));
}

Result<WriterOptions> read_options(schema::StagerOpen::Request::Reader in) {
  STOKER_TRY(check_protocol(in.getProtocol()));
  const double timeout = in.getCommitTimeoutSeconds();
  WriterOptions options{.attempt = in.getAttempt(),
                        .rank = in.getRank(),
                        .world_size = in.getWorldSize(),
                        .keep = in.getKeep(),
                        .keep_every = in.getKeepEvery(),
                        .skip_when_behind = in.getSkipWhenBehind(),
                        .slots = in.getSlots(),
                        .commit_timeout = timeout > 0 ? from_seconds(timeout) : Duration::zero()};
  options.job = {job::bounded_name(rpc::view(in.getJobId())),
                 job::bounded_name(rpc::view(in.getJobName()))};
  options.keep_best = in.getKeepBest();
  if (in.hasMetric()) {
    options.ranking = {std::string(rpc::view(in.getMetric())), in.getPrefersHigh()};
  }
  if (in.hasDirectory()) {
    options.directory = rpc::view(in.getDirectory());
  }
  STOKER_TRY(validate(options));
  return options;
}

void write_account(const Environment& account, Variables::Builder out) {
  for (unsigned i = 0; const auto& [name, value] : account) {
    out[i].setName(rpc::data(name));
    out[i++].setValue(rpc::data(value));
  }
}

Environment read_account(Variables::Reader in) {
  Environment account;
  for (const auto variable : in) {
    account.emplace(rpc::view(variable.getName()), rpc::view(variable.getValue()));
  }
  return account;
}

void write_view(const DirectoryView& view, schema::StagerDirectory::Builder out) {
  out.setPath(rpc::data(view.path.native()));
  out.setKey(view.identity);
  out.setUmask(static_cast<int32_t>(or_minus_one(view.modes.umask)));
  out.setGroup(or_minus_one(view.modes.group));
  write_account(view.account, out.initAccount(static_cast<unsigned>(view.account.size())));
}

Result<DirectoryView> read_view(schema::StagerDirectory::Reader in, std::vector<Fd>& descriptors) {
  DirectoryView view{
      .path = rpc::view(in.getPath()),
      .identity = in.getKey(),
      .modes = {unless_negative<mode_t>(in.getUmask()), unless_negative<gid_t>(in.getGroup())},
      .account = read_account(in.getAccount())};
  if (!view.path.is_absolute() && !s3::is_url(view.path)) {
    return fail(Code::kInvalidArgument, "'{}' is not an absolute path", view.path);
  }
  if (in.getHasDescriptor()) {
    if (descriptors.empty()) {
      return fail(Code::kOverloaded, "the stager could not take a descriptor for {}", view.path);
    }
    view.descriptor = std::make_shared<Fd>(std::move(descriptors.front()));
    descriptors.erase(descriptors.begin());
  }
  return view;
}

void write_plan(const Plan& plan, schema::StagerPlan::Builder out) {
  out.setLayoutVersion(kLayoutVersion);
  out.setArchive(plan.container() == Container::kArchive);
  out.setPlain(plan.container() == Container::kPlain);
  auto items = out.initItems(static_cast<unsigned>(plan.items().size()));
  for (unsigned i = 0; i < items.size(); ++i) {
    write_item(plan.items()[i], items[i]);
  }
}

Result<std::shared_ptr<const Plan>> read_plan(schema::StagerPlan::Reader in) {
  if (in.getLayoutVersion() != kLayoutVersion) {
    return fail(Code::kUnsupported,
                "the client lays checkpoints out by version {} and the stager by version {}; run "
                "`stoker down`, so that a stager of the client's release starts",
                in.getLayoutVersion(), kLayoutVersion);
  }
  std::vector<Item> items;
  for (const auto item : in.getItems()) {
    STOKER_ASSIGN(items.emplace_back(), read_item(item));
  }
  if (in.getPlain()) {
    return Plan::make(std::move(items), Container::kPlain);
  }
  return Plan::make(std::move(items), in.getArchive() ? Container::kArchive : Container::kRecords);
}

}  // namespace stoker::checkpoint
