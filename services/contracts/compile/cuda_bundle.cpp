#include "services/contracts/compile/cuda_bundle.h"

#include <zstd.h>

#include <algorithm>
#include <charconv>
#include <tuple>

#include "common/digest.h"
#include "services/contracts/compile/record.h"
#include "services/contracts/compile/string_list.h"
#include "stoker/compiler.h"

namespace stoker {
namespace compile {
namespace {

constexpr std::string_view kBundleTag = "bundle 1";
constexpr std::string_view kImagesTag = "images 1";
constexpr Bytes kLargestBundle = gibibytes(1);

/// Checks and decompresses a bundle. The result is a record of the toolkit's version, followed by
/// each target and its image.
Result<std::string> open_bundle(std::string_view bundle) {
  STOKER_ASSIGN(const auto fields, unpack_record(kBundleTag, bundle));
  if (fields.size() == 2 && fields[0] == text_of(Digest::of(fields[1]).bytes)) {
    const auto size = ZSTD_getFrameContentSize(fields[1].data(), fields[1].size());
    std::string images(size <= kLargestBundle.count ? size : 0, '\0');
    if (ZSTD_decompress(images.data(), images.size(), fields[1].data(), fields[1].size()) == size) {
      return images;
    }
  }
  return fail(Code::kCorrupt, "the bundle is damaged; build it again");
}

std::string dotted(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

std::optional<CudaTarget> CudaTarget::parse(std::string_view name) {
  CudaTarget target{.ptx = name.starts_with("compute_")};
  if (!target.ptx && !name.starts_with("sm_")) {
    return std::nullopt;
  }
  name.remove_prefix(name.find('_') + 1);
  if (name.ends_with('a') || name.ends_with('f')) {
    target.suffix = name.back();
    name.remove_suffix(1);
  }
  const auto [end, error] = std::from_chars(name.begin(), name.end(), target.capability);
  if (error != std::errc() || end != name.end() || target.capability < 10) {
    return std::nullopt;
  }
  return target;
}

bool CudaTarget::runs_on(int device) const {
  if (suffix == 'a') {
    return device == capability;
  }
  return device >= capability && ((ptx && suffix == '\0') || device / 10 == capability / 10);
}

Status check_target(std::string_view target) {
  const auto is_cuda = [](std::string_view name) { return CudaTarget::parse(name).has_value(); };
  if (target == "cpu" || target == "vulkan" ||
      (!target.empty() && std::ranges::all_of(split(target, ','), is_cuda))) {
    return {};
  }
  return fail(Code::kInvalidArgument,
              "unknown target \"{}\"; use cpu, vulkan, or CUDA architectures such as sm_90 or "
              "sm_80,sm_90",
              target);
}

Result<std::string> pack_cuda_bundle(int toolkit_version,
                                     const std::map<std::string, std::string>& images) {
  std::vector<std::string> fields{std::to_string(toolkit_version)};
  for (const auto& [target, image] : images) {
    append(fields, {target, image});
  }
  const std::string plain = pack_record(kImagesTag, fields);
  std::string packed(ZSTD_compressBound(plain.size()), '\0');
  const std::size_t size =
      ZSTD_compress(packed.data(), packed.size(), plain.data(), plain.size(), ZSTD_CLEVEL_DEFAULT);
  if (ZSTD_isError(size) != 0) {
    return fail(Code::kInternal, "zstd: {}", ZSTD_getErrorName(size));
  }
  packed.resize(size);
  return pack_record(kBundleTag, {{std::string(text_of(Digest::of(packed).bytes)), packed}});
}

}  // namespace compile

Result<std::string> select_image(std::string_view bundle, int compute_capability,
                                 int driver_version) {
  STOKER_ASSIGN(const std::string images, compile::open_bundle(bundle));
  STOKER_ASSIGN(const auto fields, compile::unpack_record(compile::kImagesTag, images));
  int toolkit = 0;
  if (fields.size() % 2 == 0 ||
      std::from_chars(fields[0].begin(), fields[0].end(), toolkit).ec != std::errc()) {
    return fail(Code::kCorrupt, "the bundle has the wrong fields; build it again");
  }
  // The best image sorts last: a cubin beats PTX, and then a newer architecture beats an older one.
  std::map<std::tuple<bool, int, char>, std::string_view> usable;
  std::vector<std::string> names;
  bool driver_too_old = false;
  for (std::size_t i = 1; i < fields.size(); i += 2) {
    names.emplace_back(fields[i]);
    const auto target = compile::CudaTarget::parse(fields[i]);
    if (!target || !target->runs_on(compute_capability)) {
      continue;
    }
    // A driver loads the cubins of any toolkit of its major version, but no newer PTX.
    if (target->ptx ? driver_version >= toolkit : driver_version / 1000 >= toolkit / 1000) {
      usable[{!target->ptx, target->capability, target->suffix}] = fields[i + 1];
    } else {
      driver_too_old = true;
    }
  }
  if (!usable.empty()) {
    return std::string(usable.rbegin()->second);
  }
  if (driver_too_old) {
    return fail(
        Code::kUnsupported,
        "the bundle ({}) was built by CUDA {}, and this sm_{} device's driver supports "
        "CUDA {}; upgrade the driver, or build for sm_{} with a toolkit of its major version "
        "(STOKER_NVRTC names its libnvrtc.so)",
        compile::join(names, ", "), compile::dotted(toolkit), compute_capability,
        compile::dotted(driver_version), compute_capability);
  }
  return fail(Code::kUnsupported, "the bundle holds {}, and none of those runs on sm_{}",
              compile::join(names, ", "), compute_capability);
}

}  // namespace stoker
