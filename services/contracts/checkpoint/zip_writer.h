#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace stoker::checkpoint {

/// Receives a file from front to back, as framing and payloads. *Payloads* are the bytes of tensors
/// and values, and *framing* is everything between them, such as zip headers. Only the size of a
/// payload is passed in, and a subclass must know where its bytes are. This base class only counts
/// bytes, which serves to compute a layout.
class ImageSink {
 public:
  explicit ImageSink(uint64_t position = 0) : position_(position) {}
  ImageSink(const ImageSink&) = delete;
  ImageSink& operator=(const ImageSink&) = delete;
  virtual ~ImageSink() = default;

  [[nodiscard]] uint64_t position() const { return position_; }
  /// Appends bytes of framing.
  void framing(std::string_view bytes);
  /// Appends a payload of that size, and returns its CRC-32. The base class returns 0.
  uint32_t payload(uint64_t size);

 private:
  virtual void on_framing(uint64_t /*offset*/, std::string_view /*bytes*/) {}
  virtual uint32_t on_payload(uint64_t /*offset*/, uint64_t /*size*/) { return 0; }

  uint64_t position_;
};

/// A run of a file that holds a tensor's or a value's own bytes.
struct Payload {
  uint64_t offset = 0;
  uint64_t size = 0;
  uint32_t crc = 0;
};

/// Writes one uncompressed zip archive, as `torch.save` does: every name under "archive/", and
/// each checksum after its data, so that nothing already passed to the sink is changed later.
class ZipWriter {
 public:
  static constexpr uint64_t kPayloadAlignment = 64;

  explicit ZipWriter(ImageSink& sink) : sink_(sink), start_(sink.position()) {}

  /// Adds a small entry, whose contents go to the sink as framing.
  void add(std::string_view name, std::string_view contents);
  /// Adds an entry whose contents are a payload, aligned to `kPayloadAlignment` in the file.
  Payload add_payload(std::string_view name, uint64_t size);
  /// Writes the central directory. Nothing may be added afterwards.
  void finish();

 private:
  uint64_t open_entry(std::string_view name, uint64_t size, bool aligned);
  void close_entry(std::string_view name, uint64_t size, uint32_t crc, uint64_t header_offset);

  ImageSink& sink_;
  uint64_t start_;
  uint64_t entries_ = 0;
  std::string directory_;
};

}  // namespace stoker::checkpoint
