#include "checkpoint_stager/save/save_messages.h"

#include "services/contracts/checkpoint/wire.h"

namespace stoker::checkpoint {

Result<Destination> read_destination(FileSystem& files, schema::StagerTarget::Reader target,
                                     const DirectoryView& directory, std::shared_ptr<Claim> claim,
                                     int64_t step) {
  if (step >= 0 && target.isStep() && claim) {
    return Destination(StepDestination{std::move(claim), step});
  }
  if (step >= 0 && !claim && directory.path.is_absolute()) {
    auto store = std::make_shared<PosixStore>(files, directory);
    if (target.isFolder()) {
      return Destination(FolderDestination{std::move(store)});
    }
    if (const Path name = target.isFile() ? rpc::view(target.getFile()) : "";
        name.has_filename() && name == name.filename()) {
      return Destination(FileDestination{std::move(store), name});
    }
  }
  return fail(Code::kInvalidArgument, "step {} has no valid destination", step);
}

Result<std::shared_ptr<StagedSave>> read_save(StagerContext& context, const WriterOptions& writer,
                                              SealReader seal, const DirectoryView& directory,
                                              std::shared_ptr<Claim> claim) {
  if (seal.getSequence() == 0 || seal.getSavedAt() > INT64_MAX) {
    return fail(Code::kInvalidArgument, "a save needs a sequence number and a time");
  }
  STOKER_ASSIGN(Destination destination,
                read_destination(context.files, seal.getTarget(), directory, std::move(claim),
                                 seal.getStep()));
  SaveInfo info{writer.attempt, seal.getSequence(), seal.getStep(), writer.world_size,
                seal.getSavedAt()};
  STOKER_ASSIGN(info.quality, decode_quality(rpc::view(seal.getQuality())));
  return std::make_shared<StagedSave>(context, std::move(info), writer.rank,
                                      std::move(destination));
}

TailSizes read_sizes(SealReader seal) {
  TailSizes sizes{.structure = seal.getStructureSize()};
  for (const uint64_t size : seal.getValueSizes()) {
    sizes.values.push_back(size);
  }
  return sizes;
}

Result<std::shared_ptr<Image>> read_image(std::shared_ptr<const Slot> slot,
                                          std::shared_ptr<const Plan> plan, SealReader seal) {
  if (plan->is_lone_file() != seal.getTarget().isFile()) {
    return fail(Code::kInvalidArgument, "the plan of a lone file must go to a file, and no other");
  }
  Checksums checksums;
  for (const int64_t checksum : seal.getChecksums()) {
    checksums.push_back(checksum);
  }
  return Image::make(std::move(slot), std::move(plan), read_sizes(seal), std::move(checksums));
}

void write_snapshot(const StagedSave& save, const WriterOptions& writer,
                    schema::StagerSnapshot::Builder out) {
  write_options(writer, out.initWriter());
  const Image& image = *save.image();
  auto seal = out.initSave();
  seal.setSequence(save.info.sequence);
  seal.setStep(save.info.step);
  seal.setSavedAt(save.info.saved_at);
  if (const auto quality = encode_quality(save.info.quality)) {
    seal.setQuality(rpc::data(*quality));
  }
  seal.setValueSizes(kj::arrayPtr(image.sizes().values.data(), image.sizes().values.size()));
  seal.setStructureSize(image.sizes().structure);
  write_plan(image.plan(), seal.initPlan());

  auto target = seal.initTarget();
  DirectoryView directory = save.destination.store().view();
  directory.account.clear();
  write_view(directory, target.initDirectory());
  if (const auto* file = save.destination.as<FileDestination>()) {
    target.setFile(rpc::data(file->name.native()));
  } else if (const auto* step = save.destination.as<StepDestination>()) {
    const ClaimTerms terms = step->claim->terms();
    seal.setDirectoryId(terms.directory_id);
    out.setSeenUntil(or_minus_one(terms.seen_until));
    out.setFirstStep(or_minus_one(terms.first_step));
  } else {
    target.setFolder();
  }
}

Result<std::shared_ptr<StagedSave>> read_snapshot(StagerContext& context,
                                                  schema::StagerSnapshot::Reader snapshot,
                                                  const DirectoryView& directory,
                                                  Claim::Holder holder) {
  STOKER_ASSIGN(const WriterOptions writer, read_options(snapshot.getWriter()));
  const SealReader seal = snapshot.getSave();
  std::shared_ptr<Claim> claim;
  if (seal.getTarget().isStep()) {
    ClaimTerms terms{seal.getDirectoryId(), unless_negative<uint64_t>(snapshot.getSeenUntil()),
                     unless_negative<int64_t>(snapshot.getFirstStep())};
    claim = std::make_shared<Claim>(StepStore::open(context.files, directory), writer,
                                    std::move(terms), holder, context.lease_time);
  }
  return read_save(context, writer, seal, directory, std::move(claim));
}

}  // namespace stoker::checkpoint
