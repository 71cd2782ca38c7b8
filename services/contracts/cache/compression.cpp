#include "services/contracts/cache/compression.h"

#include <lz4.h>
#include <zstd.h>

#include <memory>
#include <span>

#include "services/contracts/cache/packing.h"

namespace stoker::cache {
namespace {

constexpr std::uint8_t kPlain = 0;
constexpr int kZstdLevel = 1;
/// Neither codec can do better than this: zstd spends four bytes on a run of 128 KiB. A header that
/// claims more is corrupt, and is refused before any memory is allocated for it.
constexpr std::uint64_t kBestRatio = 32768;

std::string header(std::uint8_t codec, std::uint64_t size) {
  return Packer().number(codec).number(size).take();
}

/// Compresses into `out`, and returns the compressed size, or 0 if that does not fit.
std::size_t encode(Codec codec, std::string_view bytes, std::span<char> out) {
  if (codec == Codec::kLz4) {
    return static_cast<std::size_t>(LZ4_compress_default(
        bytes.data(), out.data(), static_cast<int>(bytes.size()), static_cast<int>(out.size())));
  }
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx);
  const std::size_t size = ZSTD_compressCCtx(context.get(), out.data(), out.size(), bytes.data(),
                                             bytes.size(), kZstdLevel);
  return ZSTD_isError(size) != 0 ? 0 : size;
}

/// Decompresses into `out`, and returns whether that filled it exactly.
bool decode(Codec codec, std::string_view body, std::span<char> out) {
  if (codec == Codec::kLz4) {
    const int size = static_cast<int>(out.size());
    return LZ4_decompress_safe(body.data(), out.data(), static_cast<int>(body.size()), size) ==
           size;
  }
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  ZSTD_freeDCtx);
  return codec == Codec::kZstd && ZSTD_decompressDCtx(context.get(), out.data(), out.size(),
                                                      body.data(), body.size()) == out.size();
}

}  // namespace

std::string compress(std::string_view bytes, Codec codec) {
  std::string out = header(static_cast<std::uint8_t>(codec), bytes.size());
  const std::size_t start = out.size();
  out.resize(start + bytes.size());
  const std::size_t size =
      encode(codec, bytes, std::span(out).subspan(start, bytes.size() / 8 * 7));
  if (size == 0) {
    out.replace(0, start, header(kPlain, bytes.size()));
    bytes.copy(&out[start], bytes.size());
  } else {
    out.resize(start + size);
  }
  return out;
}

Result<std::string_view> decompress(std::string_view compressed, Bytes limit,
                                    std::string& scratch) {
  Unpacker in(compressed);
  const auto codec = in.number<std::uint8_t>();
  const auto size = in.number<std::uint64_t>();
  const std::string_view body = in.rest();
  if (in.ok() && size <= limit.count && size / kBestRatio <= body.size()) {
    if (codec == kPlain && body.size() == size) {
      return body;
    }
    scratch.resize(size);
    if (decode(Codec{codec}, body, scratch)) {
      return std::string_view(scratch);
    }
  }
  return fail(Code::kCorrupt, "compressed data cannot be decoded");
}

}  // namespace stoker::cache
