#include "services/client/cache/compression.h"

#include <zstd.h>

#include <memory>

#include "services/client/cache/packing.h"

namespace stoker::cache {
namespace {

constexpr std::uint8_t kPlain = 0;
constexpr std::uint8_t kZstd = 1;
constexpr int kLevel = 1;

std::string header(std::uint8_t codec, std::uint64_t size) {
  return Packer().number(codec).number(size).take();
}

}  // namespace

std::string compress(std::string_view bytes) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx);
  std::string out = header(kZstd, bytes.size());
  const std::size_t start = out.size();
  out.resize(start + bytes.size());
  // With this little room, zstd fails on whatever is not worth compressing.
  const std::size_t size = ZSTD_compressCCtx(context.get(), &out[start], bytes.size() / 8 * 7,
                                             bytes.data(), bytes.size(), kLevel);
  if (ZSTD_isError(size) != 0) {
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
  if (in.ok() && size <= limit.count) {
    if (codec == kPlain && body.size() == size) {
      return body;
    }
    if (codec == kZstd) {
      thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(
          ZSTD_createDCtx(), ZSTD_freeDCtx);
      scratch.resize(size);
      if (ZSTD_decompressDCtx(context.get(), scratch.data(), size, body.data(), body.size()) ==
          size) {
        return std::string_view(scratch);
      }
    }
  }
  return fail(Code::kCorrupt, "compressed data cannot be decoded");
}

}  // namespace stoker::cache
