#pragma once

#include <cstddef>
#include <cstdint>

/// The part of ONNX Runtime's C API that Stoker calls. That API is a table of functions which only
/// grows, so each function is declared by its place in the table and its parameters.
namespace stoker::agent::ort {

/// The version of the table to ask for, which ONNX Runtime 1.16 and later provide.
inline constexpr uint32_t kApiVersion = 16;

using Slot = void (*)();

/// What `OrtGetApiBase`, the library's entry point, returns.
struct ApiBase {
  /// Returns null if the library is too old.
  const Slot* (*table)(uint32_t version);
  const char* (*release)();
};

/// A call that fails returns one of these, and otherwise null.
struct Failure;
struct Allocator;
struct CudaOptions;
struct Environment;
struct MemoryInfo;
struct Session;
struct SessionOptions;
struct TypeAndShape;
struct Value;

inline constexpr int kLogErrorsOnly = 3;
inline constexpr int kDeviceAllocator = 0;
inline constexpr int kDefaultMemory = 0;
inline constexpr int kInvalidProtobuf = 7;
inline constexpr int kNotImplemented = 9;
inline constexpr int kInvalidGraph = 10;

template <class Signature>
struct Function {
  std::size_t place;
};
template <class... Parameters>
using Fallible = Function<Failure*(Parameters...)>;
template <class Object>
using Release = Function<void(Object*)>;
using Names = const char* const*;

// Each is named as in onnxruntime_c_api.h, behind the k.
inline constexpr Function<int(const Failure*)> kGetErrorCode{1};
inline constexpr Function<const char*(const Failure*)> kGetErrorMessage{2};
inline constexpr Fallible<int, const char*, Environment**> kCreateEnv{3};
inline constexpr Fallible<const Environment*> kDisableTelemetryEvents{6};
inline constexpr Fallible<const Environment*, const char*, const SessionOptions*, Session**>
    kCreateSession{7};
inline constexpr Fallible<Session*, const void*, Names, const Value* const*, std::size_t, Names,
                          std::size_t, Value**>
    kRun{9};
inline constexpr Fallible<SessionOptions**> kCreateSessionOptions{10};
inline constexpr Fallible<SessionOptions*, int> kSetIntraOpNumThreads{24};
inline constexpr Fallible<const Session*, std::size_t*> kSessionGetInputCount{30};
inline constexpr Fallible<const Session*, std::size_t*> kSessionGetOutputCount{31};
inline constexpr Fallible<const Session*, std::size_t, Allocator*, char**> kSessionGetInputName{36};
inline constexpr Fallible<const Session*, std::size_t, Allocator*, char**> kSessionGetOutputName{
    37};
inline constexpr Fallible<const MemoryInfo*, void*, std::size_t, const int64_t*, std::size_t, int,
                          Value**>
    kCreateTensorWithDataAsOrtValue{49};
inline constexpr Fallible<Value*, void**> kGetTensorMutableData{51};
inline constexpr Fallible<const TypeAndShape*, int*> kGetTensorElementType{60};
inline constexpr Fallible<const TypeAndShape*, std::size_t*> kGetDimensionsCount{61};
inline constexpr Fallible<const TypeAndShape*, int64_t*, std::size_t> kGetDimensions{62};
inline constexpr Fallible<const Value*, TypeAndShape**> kGetTensorTypeAndShape{65};
inline constexpr Fallible<int, int, MemoryInfo**> kCreateCpuMemoryInfo{69};
inline constexpr Fallible<Allocator*, void*> kAllocatorFree{76};
inline constexpr Fallible<Allocator**> kGetAllocatorWithDefaultOptions{78};
inline constexpr Release<Failure> kReleaseStatus{93};
inline constexpr Release<MemoryInfo> kReleaseMemoryInfo{94};
inline constexpr Release<Session> kReleaseSession{95};
inline constexpr Release<Value> kReleaseValue{96};
inline constexpr Release<TypeAndShape> kReleaseTensorTypeAndShapeInfo{99};
inline constexpr Release<SessionOptions> kReleaseSessionOptions{100};
inline constexpr Fallible<SessionOptions*, const char*, const char*> kAddSessionConfigEntry{130};
inline constexpr Fallible<SessionOptions*, const CudaOptions*>
    kSessionOptionsAppendExecutionProviderCudaV2{204};
inline constexpr Fallible<CudaOptions**> kCreateCUDAProviderOptions{205};
inline constexpr Fallible<CudaOptions*, Names, Names, std::size_t> kUpdateCUDAProviderOptions{206};
inline constexpr Release<CudaOptions> kReleaseCUDAProviderOptions{208};

}  // namespace stoker::agent::ort
