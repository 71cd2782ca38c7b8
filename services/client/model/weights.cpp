#include "services/client/model/weights.h"

#include <sys/mman.h>

#include <algorithm>

#include "services/contracts/compile/memo.h"
#include "services/rpc/await.h"
#include "services/stack/pool_files.h"

namespace stoker::model {
namespace {

/// A GPU allocates no less than this, so smaller weights share a buffer with their neighbours.
constexpr Bytes kSmall = mebibytes(2);
constexpr uint64_t kAlignment = 64;

/// A run of consecutive constants that becomes one buffer in the agent. Weights are shared in these
/// units.
struct Piece {
  std::span<const Constant> constants;
  std::vector<uint64_t> offsets{};
  uint64_t bytes = 0;
};

using Names = std::vector<std::string>;

std::vector<Piece> cut_into_pieces(std::span<const Constant> constants) {
  std::vector<Piece> pieces;
  for (const Constant& constant : constants) {
    if (pieces.empty() || constant.size >= kSmall || pieces.back().bytes >= kSmall.count) {
      pieces.push_back({{&constant, 0}});
    }
    Piece& piece = pieces.back();
    piece.constants = {piece.constants.data(), piece.constants.size() + 1};
    piece.offsets.push_back(piece.bytes);
    piece.bytes +=
        std::max<uint64_t>((constant.size.count + kAlignment - 1) / kAlignment, 1) * kAlignment;
  }
  return pieces;
}

/// Gives the model the named pieces, and returns the segment of each, or 0 for one that the device
/// lacks.
Result<std::vector<uint64_t>> attach(Device::Impl& device, uint64_t model, const Names& names) {
  rpc::Request<schema::AgentModelWeights> request;
  request->setModel(model);
  auto listed = request->initNames(names.size());
  for (unsigned i = 0; i < listed.size(); ++i) {
    listed.set(i, names[i]);
  }
  STOKER_ASSIGN(const auto reply, device.session->call<schema::AgentModelWeights>(request));
  std::vector<uint64_t> segments(names.size());
  for (unsigned i = 0; i < segments.size() && i < reply->getSegments().size(); ++i) {
    segments[i] = reply->getSegments()[i];
  }
  return segments;
}

/// Names a model's pieces by their digests, and must be given them in order. A model maps each name
/// only once, so two writable pieces with equal bytes would alias. Such a piece's name therefore
/// also counts the equal ones before it.
class Namer {
 public:
  std::string name(const Piece& piece, ByteView bytes) {
    std::string digest = Digest::of(bytes).hex();
    if (std::ranges::none_of(piece.constants, &Constant::is_state)) {
      return digest;
    }
    return Digest::of(bytes_of(fmt::format("state {} {}", digest, ++states_[digest]))).hex();
  }

 private:
  std::map<std::string, uint64_t> states_;
};

/// Reads the next piece, uploads it unless the device has it, and returns its name. The name is
/// always computed from the bytes just read, so that a file which changes cannot put wrong weights
/// under a shared name.
Result<std::string> send_piece(const Piece& piece, ZipArchive::Reader& blob, Namer& namer,
                               Device::Impl& device, uint64_t model) {
  // Use mmap, because the heap might keep this much memory for the life of the process.
  void* const pages =
      ::mmap(nullptr, piece.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    return fail(Code::kOutOfMemory, "no room to read {} of its weights", Bytes{piece.bytes});
  }
  const auto unmap = [&](std::byte* start) { ::munmap(start, piece.bytes); };
  const std::unique_ptr<std::byte, decltype(unmap)> memory(static_cast<std::byte*>(pages), unmap);
  for (std::size_t i = 0; i < piece.constants.size(); ++i) {
    STOKER_TRY(blob.read({memory.get() + piece.offsets[i], piece.constants[i].size.count}));
  }
  std::string name = namer.name(piece, {memory.get(), piece.bytes});
  STOKER_ASSIGN(const auto segments, attach(device, model, {name}));
  if (segments[0] == 0) {
    const auto length = static_cast<int64_t>(piece.bytes);
    STOKER_ASSIGN(const auto view, agent::StridedView::of({.data = memory.get(),
                                                           .ndim = 1,
                                                           .dtype = dlpack::data_type_of<uint8_t>(),
                                                           .shape = &length},
                                                          0));
    STOKER_TRY(device.memory->publish(name, view, agent::Published::kWeights));
    STOKER_TRY(attach(device, model, {name}));
  }
  return name;
}

Result<Names> send_all(const Archive& archive, std::span<const Piece> pieces, Device::Impl& device,
                       uint64_t model) {
  STOKER_ASSIGN(auto blob, archive.zip.reader(archive.description.blob));
  Names names;
  Namer namer;
  for (const Piece& piece : pieces) {
    STOKER_TRY(rpc::check_interrupt());
    STOKER_ASSIGN(names.emplace_back(), send_piece(piece, blob, namer, device, model));
  }
  STOKER_TRY(blob.finish());
  return names;
}

/// Returns the segment of each piece. The pieces' names are remembered by the file's identity, so
/// that loading it again needs no reading unless the agent has dropped a piece.
Result<std::vector<uint64_t>> place_pieces(const Archive& archive, std::span<const Piece> pieces,
                                           Device::Impl& device, uint64_t model) {
  const Result<Home> home = Home::find(device.stack.home);
  const compile::Memo memo(home ? compile::memo_directory(*home) : Path());
  const std::string file = archive.zip.stable_path();
  const auto stamp = compile::FileStamp::of(file);
  const std::string question = fmt::format("weights 1 {} {} {} {} {}", stamp.device, stamp.inode,
                                           stamp.size, stamp.modified, stamp.changed);
  const auto send = [&] { return send_all(archive, pieces, device, model); };
  STOKER_ASSIGN(Names names,
                memo.get_or_compute({question}, [&](compile::FileDependencies& dependencies) {
                  std::error_code unnamed;
                  if (dependencies.watch(std::filesystem::read_symlink(file, unnamed)) != stamp) {
                    dependencies.mark_untrackable();
                  }
                  return send();
                }));
  STOKER_ASSIGN(auto segments, attach(device, model, names));
  if (segments.size() != pieces.size() || std::ranges::count(segments, 0U) != 0) {
    STOKER_ASSIGN(names, send());
    STOKER_ASSIGN(segments, attach(device, model, names));
  }
  if (std::ranges::count(segments, 0U) != 0) {
    return fail(Code::kOutOfMemory, "other clients took the room for its weights on {}",
                device.info.name);
  }
  return segments;
}

}  // namespace

Result<std::vector<agent::PlacedWeight>> share_weights(const Archive& archive, Device::Impl& device,
                                                       uint64_t model) {
  const std::vector<Piece> pieces = cut_into_pieces(archive.description.constants);
  std::vector<agent::PlacedWeight> weights;
  if (pieces.empty()) {
    return weights;
  }
  STOKER_ASSIGN(const auto segments, place_pieces(archive, pieces, device, model));
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    for (std::size_t i = 0; const Constant& constant : pieces[index].constants) {
      const uint64_t skipped =
          constant.size.count != 0 ? constant.offset * constant.dtype.element_bits() / 8 : 0;
      agent::PlacedWeight& weight = weights.emplace_back();
      weight.tensor = {.segment = segments[index],
                       .offset = pieces[index].offsets[i++] + skipped,
                       .dtype = constant.dtype,
                       .ndim = static_cast<uint32_t>(constant.shape.size())};
      std::ranges::copy(constant.shape, weight.tensor.shape.begin());
      std::ranges::copy(constant.strides, weight.tensor.strides.begin());
      weight.on_host = constant.on_host ? 1 : 0;
      weight.is_state = constant.is_state ? 1 : 0;
      std::ranges::copy(constant.name, weight.name.begin());
    }
  }
  return weights;
}

}  // namespace stoker::model
