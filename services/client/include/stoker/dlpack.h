#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

/// The tensor descriptions of DLPack 1.x, with the same layout under Stoker's own names. This
/// header can be included beside any release of dlpack.h, and needs none.
namespace stoker::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr uint32_t kMinorVersion = 1;

// The widths of these enums are part of the ABI. Producers may use values that are not listed.
enum class DeviceType : int32_t {  // NOLINT(performance-enum-size)
  kCpu = 1,
  kCuda = 2,
  kCudaHost = 3,
  kVulkan = 7,
  kExtension = 12,
  kCudaManaged = 13,
};

enum class TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kOpaqueHandle = 3,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kFloat8E3M4 = 7,
  kFloat8E4M3 = 8,
  kFloat8E4M3B11Fnuz = 9,
  kFloat8E4M3Fn = 10,
  kFloat8E4M3Fnuz = 11,
  kFloat8E5M2 = 12,
  kFloat8E5M2Fnuz = 13,
  kFloat8E8M0Fnu = 14,
  kFloat6E2M3Fn = 15,
  kFloat6E3M2Fn = 16,
  kFloat4E2M1Fn = 17,
};

struct Device {
  DeviceType device_type = DeviceType::kCpu;
  int32_t device_id = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// One element is `lanes` values of `bits` bits each.
struct DataType {
  TypeCode code = TypeCode::kUInt;
  uint8_t bits = 8;
  uint16_t lanes = 1;

  [[nodiscard]] constexpr size_t element_bits() const { return size_t{bits} * lanes; }
  friend bool operator==(const DataType&, const DataType&) = default;
};

/// The data type of a C++ arithmetic type.
template <typename T>
  requires std::is_arithmetic_v<T>
constexpr DataType data_type_of() {
  constexpr TypeCode kCode = std::is_same_v<std::remove_cv_t<T>, bool> ? TypeCode::kBool
                             : std::is_floating_point_v<T>             ? TypeCode::kFloat
                             : std::is_signed_v<T>                     ? TypeCode::kInt
                                                                       : TypeCode::kUInt;
  return {kCode, sizeof(T) * 8, 1};
}

/// A view that owns neither its elements nor its `shape` and `strides` arrays.
struct Tensor {
  void* data = nullptr;
  Device device;
  /// This and `dtype` are refused if left out, since any default would describe too little.
  int32_t ndim = -1;
  DataType dtype{.bits = 0};
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;  ///< In elements. Null stands for dense row-major order.
  uint64_t byte_offset = 0;          ///< From `data` to the element whose indices are all zero.
};

/// Anything with the members of `Tensor`, such as the `DLTensor` of your own dlpack.h.
template <typename T>
concept TensorLike = requires(const T& t) {
  t.data;
  t.device.device_type;
  t.dtype.lanes;
  t.shape[0];
  t.strides[0];
  t.byte_offset;
};

/// Describes the same memory as `tensor`, and borrows its `shape` and `strides`.
template <TensorLike T>
Tensor view(const T& tensor) {
  return {tensor.data,
          {static_cast<DeviceType>(tensor.device.device_type), tensor.device.device_id},
          tensor.ndim,
          {static_cast<TypeCode>(tensor.dtype.code), tensor.dtype.bits, tensor.dtype.lanes},
          tensor.shape,
          tensor.strides,
          tensor.byte_offset};
}

/// A tensor on loan, as exchanged before DLPack 1.0. The borrower calls `deleter` once, if set.
struct ManagedTensor {
  Tensor dl_tensor;
  void* manager_ctx = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
};

struct Version {
  uint32_t major = kMajorVersion;
  uint32_t minor = kMinorVersion;
};

inline constexpr uint64_t kFlagReadOnly = 1;
inline constexpr uint64_t kFlagCopied = 2;
/// Elements narrower than a byte take a whole byte each. Without this flag they are packed.
inline constexpr uint64_t kFlagSubBytePadded = 4;

/// A tensor on loan. Under another major version only `version` and `deleter` may be used.
struct ManagedTensorVersioned {
  Version version;
  void* manager_ctx = nullptr;
  void (*deleter)(ManagedTensorVersioned*) = nullptr;
  uint64_t flags = 0;
  Tensor dl_tensor;
};

static_assert(sizeof(Tensor) == 48 && offsetof(Tensor, shape) == 24);
static_assert(sizeof(ManagedTensor) == 64);
static_assert(offsetof(ManagedTensorVersioned, dl_tensor) == 32);

}  // namespace stoker::dlpack
