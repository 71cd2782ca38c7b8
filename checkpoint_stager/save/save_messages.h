#pragma once

#include "checkpoint_stager/save/staged_save.h"
#include "services/schema/stager.capnp.h"

/// Converts between the stager's saves and the messages that describe them.
namespace stoker::checkpoint {

using SealReader = schema::StagerSeal::Request::Reader;

/// Returns where a save goes. `claim` is the rank's claim on its directory of steps, and is null
/// for a rank that saves lone folders and files.
Result<Destination> read_destination(FileSystem& files, schema::StagerTarget::Reader target,
                                     const DirectoryView& directory, std::shared_ptr<Claim> claim,
                                     int64_t step);

/// Makes the save that a seal describes. The caller then gives it an image or a stream.
Result<std::shared_ptr<StagedSave>> read_save(StagerContext& context, const WriterOptions& writer,
                                              SealReader seal, const DirectoryView& directory,
                                              std::shared_ptr<Claim> claim);

TailSizes read_sizes(SealReader seal);

/// Makes the image of a sealed slot. The caller must still have it framed and scanned.
Result<std::shared_ptr<Image>> read_image(std::shared_ptr<const Slot> slot,
                                          std::shared_ptr<const Plan> plan, SealReader seal);

/// Describes a save that has its image, so that another stager can make it again from the bytes of
/// its slot. The client's checksums, credentials and descriptor are left out.
void write_snapshot(const StagedSave& save, const WriterOptions& writer,
                    schema::StagerSnapshot::Builder out);

/// Rebuilds a save from what `write_snapshot` wrote. It has no image yet. If it is a step, it gets
/// a claim of its own, for `holder`.
Result<std::shared_ptr<StagedSave>> read_snapshot(StagerContext& context,
                                                  schema::StagerSnapshot::Reader snapshot,
                                                  const DirectoryView& directory,
                                                  Claim::Holder holder);

}  // namespace stoker::checkpoint
