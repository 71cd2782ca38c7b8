#include "services/client/cache/export_bundle.h"

#include "services/contracts/cache/compression.h"

namespace stoker::cache {
namespace {

constexpr std::string_view kMagic = "STOKERCB";
constexpr std::uint32_t kVersion = 1;
constexpr std::size_t kHeaderSize = kMagic.size() + sizeof kVersion;
constexpr std::size_t kChunkHeaderSize = sizeof(std::uint32_t) + sizeof(Digest);
constexpr Bytes kChunkTarget = mebibytes(8);
constexpr Bytes kLargestChunk = Bytes{kMaxValueSize} + mebibytes(16);

std::string header() { return Packer().raw(kMagic).number(kVersion).take(); }

/// Each chunk's digest also covers all the chunks before it, so none can be dropped or moved
/// unnoticed.
Digest extend(const Digest& chain, std::string_view stored) {
  return Hasher().update(chain.bytes).update(bytes_of(stored)).finish();
}

/// Reads a file from front to back.
struct Source {
  File& file;
  const Path& name;
  Bytes size;
  std::uint64_t offset = 0;

  Error damaged(std::string_view how) const {
    return fail(Code::kCorrupt, "the bundle {} {}; copy or export it again", name, how);
  }

  Result<std::string> next(std::size_t count) {
    std::string bytes;
    if (count <= size.count - offset) {
      bytes.resize(count);
      STOKER_ASSIGN(const auto got, file.read_at(offset, std::as_writable_bytes(std::span(bytes))));
      bytes.resize(got);
    }
    if (bytes.size() != count) {
      return damaged(fmt::format("is cut short at {} bytes", size.count));
    }
    offset += count;
    return bytes;
  }
};

Status check_header(Source& source) {
  STOKER_ASSIGN(const auto magic,
                source.next(std::min<std::size_t>(kMagic.size(), source.size.count)));
  if (magic != kMagic) {
    return fail(Code::kInvalidArgument, "{} is not a bundle that `stoker cache export` wrote",
                source.name);
  }
  STOKER_ASSIGN(const auto rest, source.next(sizeof kVersion));
  if (const auto version = Unpacker(rest).number<std::uint32_t>(); version != kVersion) {
    return fail(Code::kUnsupported,
                "the bundle {} has format version {}, and this Stoker reads version {}; upgrade it",
                source.name, version, kVersion);
  }
  return {};
}

Result<std::vector<PutItem>> parse_records(std::string_view records) {
  std::vector<PutItem> entries;
  Unpacker in(records);
  while (!in.at_end()) {
    PutItem& entry = entries.emplace_back();
    entry.key = {.space = in.text(), .name = in.text(), .fields = in.text()};
    entry.cost = std::chrono::milliseconds(in.number<std::uint64_t>());
    entry.pin = in.number<std::uint8_t>() != 0;
    entry.value = in.text();
    if (!in.ok()) {
      return fail(Code::kCorrupt, "it is incomplete");
    }
    STOKER_TRY(check_key(entry.key));
    STOKER_TRY(check_value_size(entry.key.name, entry.value.size()));
    if (in.rest_size() > 0 && records.size() - in.rest_size() >= kChunkTarget.count) {
      return fail(Code::kCorrupt, "it starts past the end of its chunk");
    }
  }
  return entries;
}

}  // namespace

BundleWriter::BundleWriter(File& file)
    : file_(file), offset_(kHeaderSize), chain_(Digest::of(header())) {}

Status BundleWriter::add(const PutItem& entry) {
  records_.text(entry.key.space)
      .text(entry.key.name)
      .text(entry.key.fields)
      .number(static_cast<std::uint64_t>(entry.cost.count()))
      .number(static_cast<std::uint8_t>(entry.pin))
      .text(entry.value);
  return records_.size() < kChunkTarget.count ? Status() : write_chunk(compress(records_.take()));
}

Status BundleWriter::finish() {
  if (records_.size() > 0) {
    STOKER_TRY(write_chunk(compress(records_.take())));
  }
  STOKER_TRY(write_chunk({}));
  STOKER_TRY(file_.write_at(0, bytes_of(header())));
  return file_.sync();
}

Status BundleWriter::write_chunk(std::string_view stored) {
  chain_ = extend(chain_, stored);
  const std::string front =
      Packer().number(static_cast<std::uint32_t>(stored.size())).digest(chain_).take();
  STOKER_TRY(file_.write_at(offset_, bytes_of(front)));
  STOKER_TRY(file_.write_at(offset_ + front.size(), bytes_of(stored)));
  offset_ += front.size() + stored.size();
  return {};
}

Status read_bundle(File& file, const Path& name,
                   const std::function<Status(std::span<const PutItem>)>& visit) {
  STOKER_ASSIGN(const Bytes file_size, file.size());
  Source source{file, name, file_size};
  STOKER_TRY(check_header(source));
  Digest chain = Digest::of(header());
  while (true) {
    const std::string where = fmt::format("is damaged in the chunk at byte {}", source.offset);
    STOKER_ASSIGN(const auto front, source.next(kChunkHeaderSize));
    Unpacker in(front);
    const auto size = in.number<std::uint32_t>();
    if (size > kLargestChunk.count) {
      return source.damaged(where);
    }
    STOKER_ASSIGN(const auto stored, source.next(size));
    chain = extend(chain, stored);
    if (chain != in.digest()) {
      return source.damaged(where);
    }
    if (stored.empty()) {
      return source.offset == file_size.count ? Status() : source.damaged("goes on past its end");
    }
    std::string scratch;
    const auto records = decompress(stored, kLargestChunk, scratch);
    if (!records) {
      return source.damaged(where);
    }
    const auto entries = parse_records(*records);
    if (!entries) {
      return source.damaged(fmt::format("has a bad entry: {}", entries.error().message));
    }
    STOKER_TRY(visit(*entries));
  }
}

}  // namespace stoker::cache
