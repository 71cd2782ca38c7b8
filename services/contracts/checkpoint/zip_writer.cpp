#include "services/contracts/checkpoint/zip_writer.h"

#include <algorithm>
#include <bit>

#include "services/contracts/checkpoint/crc32.h"

namespace stoker::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "records are stored little-endian");

constexpr std::string_view kFolder = "archive/";
constexpr uint64_t kMax16 = 0xffff;
constexpr uint64_t kMax32 = 0xffffffff;
constexpr uint64_t kLocalHeaderSize = 30;
constexpr uint16_t kZip64Version = 45;
constexpr uint16_t kFlags = 0x0808;         // sizes follow the data; names are UTF-8
constexpr uint16_t kFirstOfJanuary = 0x21;  // of 1980, so that equal states give equal files

template <typename T>
void put(std::string& out, uint64_t value) {
  const auto narrow = static_cast<T>(value);
  out.append(reinterpret_cast<const char*>(&narrow), sizeof narrow);
}

/// The fields that a local header and a directory entry share, up to the extra field's length.
void put_entry_fields(std::string& out, std::string_view name, uint64_t size, uint32_t crc,
                      bool zip64, uint64_t extra_size) {
  put<uint16_t>(out, zip64 ? kZip64Version : 20);
  put<uint16_t>(out, kFlags);
  put<uint32_t>(out, 0);  // stored; midnight
  put<uint16_t>(out, kFirstOfJanuary);
  put<uint32_t>(out, crc);
  put<uint32_t>(out, zip64 ? kMax32 : size);
  put<uint32_t>(out, zip64 ? kMax32 : size);
  put<uint16_t>(out, kFolder.size() + name.size());
  put<uint16_t>(out, extra_size);
}

}  // namespace

void ImageSink::framing(std::string_view bytes) {
  on_framing(position_, bytes);
  position_ += bytes.size();
}

uint32_t ImageSink::payload(uint64_t size) {
  const uint32_t crc = on_payload(position_, size);
  position_ += size;
  return crc;
}

void ZipWriter::add(std::string_view name, std::string_view contents) {
  const uint64_t header = open_entry(name, contents.size(), false);
  sink_.framing(contents);
  close_entry(name, contents.size(), crc32(contents), header);
}

Payload ZipWriter::add_payload(std::string_view name, uint64_t size) {
  const uint64_t header = open_entry(name, size, true);
  Payload payload{sink_.position(), size};
  payload.crc = sink_.payload(size);
  close_entry(name, size, payload.crc, header);
  return payload;
}

uint64_t ZipWriter::open_entry(std::string_view name, uint64_t size, bool aligned) {
  const uint64_t offset = sink_.position();
  const bool zip64 = size >= kMax32;
  std::string extra;
  if (zip64) {
    put<uint16_t>(extra, 1);
    put<uint16_t>(extra, 16);
    extra.append(16, '\0');
  }
  if (aligned) {
    extra += "FB";  // PyTorch's tag for padding
    const uint64_t end =
        offset + kLocalHeaderSize + kFolder.size() + name.size() + extra.size() + 2;
    const uint64_t padding = (kPayloadAlignment - (end % kPayloadAlignment)) % kPayloadAlignment;
    put<uint16_t>(extra, padding);
    extra.append(padding, 'Z');
  }
  std::string header = "PK\3\4";
  put_entry_fields(header, name, 0, 0, zip64, extra.size());
  sink_.framing(header.append(kFolder).append(name).append(extra));
  return offset - start_;
}

void ZipWriter::close_entry(std::string_view name, uint64_t size, uint32_t crc,
                            uint64_t header_offset) {
  std::string descriptor = "PK\7\x08";
  put<uint32_t>(descriptor, crc);
  const auto put_size = size >= kMax32 ? put<uint64_t> : put<uint32_t>;
  put_size(descriptor, size);
  put_size(descriptor, size);
  sink_.framing(descriptor);

  const bool zip64 = size >= kMax32 || header_offset >= kMax32;
  directory_ += "PK\1\2";
  put<uint16_t>(directory_, kZip64Version);
  put_entry_fields(directory_, name, size, crc, zip64, zip64 ? 28 : 0);
  directory_.append(10, '\0');  // no comment, first disk, no attributes
  put<uint32_t>(directory_, zip64 ? kMax32 : header_offset);
  directory_.append(kFolder).append(name);
  if (zip64) {
    put<uint16_t>(directory_, 1);
    put<uint16_t>(directory_, 24);
    put<uint64_t>(directory_, size);
    put<uint64_t>(directory_, size);
    put<uint64_t>(directory_, header_offset);
  }
  ++entries_;
}

void ZipWriter::finish() {
  const uint64_t offset = sink_.position() - start_;
  const uint64_t size = directory_.size();
  std::string& out = directory_;
  if (entries_ >= kMax16 || offset + size >= kMax32) {
    out += "PK\6\6";
    put<uint64_t>(out, 44);  // what is left of this record
    put<uint16_t>(out, kZip64Version);
    put<uint16_t>(out, kZip64Version);
    put<uint64_t>(out, 0);  // disk numbers
    put<uint64_t>(out, entries_);
    put<uint64_t>(out, entries_);
    put<uint64_t>(out, size);
    put<uint64_t>(out, offset);
    out += "PK\6\7";
    put<uint32_t>(out, 0);
    put<uint64_t>(out, offset + size);
    put<uint32_t>(out, 1);  // disks in all
  }
  out += "PK\5\6";
  put<uint32_t>(out, 0);  // disk numbers
  put<uint16_t>(out, std::min(entries_, kMax16));
  put<uint16_t>(out, std::min(entries_, kMax16));
  put<uint32_t>(out, std::min(size, kMax32));
  put<uint32_t>(out, std::min(offset, kMax32));
  put<uint16_t>(out, 0);  // no comment
  sink_.framing(out);
}

}  // namespace stoker::checkpoint
