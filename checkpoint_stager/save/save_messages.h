#pragma once

#include "checkpoint_stager/save/staged_save.h"
#include "services/schema/stager.capnp.h"

/// Makes saves from the messages that describe them, and the other way round.
namespace stoker::checkpoint {

using SealReader = schema::StagerSeal::Request::Reader;

/// `claim` is that of the rank's directory of steps, and null if it has none.
Result<Destination> read_destination(FileSystem& files, schema::StagerTarget::Reader target,
                                     const DirectoryView& directory, std::shared_ptr<Claim> claim,
                                     int64_t step);

/// The save has no bytes yet.
Result<std::shared_ptr<StagedSave>> read_save(StagerContext& context, const WriterOptions& writer,
                                              SealReader seal, const DirectoryView& directory,
                                              std::shared_ptr<Claim> claim);

TailSizes read_sizes(SealReader seal);

/// The image has yet to be examined.
Result<std::shared_ptr<Image>> read_image(std::shared_ptr<const Slot> slot,
                                          std::shared_ptr<const Plan> plan, SealReader seal);

/// Describes a save that has its image, so that another stager can make it again from the bytes of
/// its slot. The client's checksums, credentials and descriptor are left out.
void write_snapshot(const StagedSave& save, const WriterOptions& writer,
                    schema::StagerSnapshot::Builder out);

/// The save has no bytes yet. If it is a step, it gets a claim of its own.
Result<std::shared_ptr<StagedSave>> read_snapshot(StagerContext& context,
                                                  schema::StagerSnapshot::Reader snapshot,
                                                  const DirectoryView& directory,
                                                  Claim::Holder holder);

}  // namespace stoker::checkpoint
