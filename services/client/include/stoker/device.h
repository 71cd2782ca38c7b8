#pragma once

#include <array>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "stoker/dlpack.h"
#include "stoker/result.h"
#include "stoker/stack.h"

/// Kernels and memory on the device agent. Every class here is a handle: copies share one object,
/// which lives until the last copy is gone and no queued launch needs it. All but `Graph` are
/// thread-safe. None can be used in a forked child.
namespace stoker {

/// A description of a device, as of when it was listed or opened.
struct DeviceInfo {
  /// A name that `Device::open` takes, such as "cpu:0" or "cuda:1".
  std::string name;
  /// Whether it is on another host, so that its memory can be copied but not mapped.
  bool remote = false;
  std::string model;
  std::string uuid;
  /// The `BuildRequest::target` that builds for it, such as "cpu" or "sm_90".
  std::string target;
  uint64_t memory_bytes = 0;
  uint32_t compute_units = 0;
  uint32_t driver_version = 0;
  /// This and the next three limit a launch on a GPU. They are zero on a CPU.
  std::array<uint32_t, 3> max_grid{};
  std::array<uint32_t, 3> max_block{};
  uint32_t max_block_threads = 0;
  uint32_t max_shared_bytes = 0;
  /// Why the device cannot be used. It is empty if the device works.
  std::string lost;
  /// How many clients have it open.
  uint32_t clients = 0;
  /// The memory that all clients together have allocated, cached or published.
  uint64_t reserved_bytes = 0;
  /// How many executors it has lost to crashes and timeouts since the agent started.
  uint64_t faults = 0;
  std::string last_fault;
};

/// A tensor that `Device::publish` has left in the agent.
struct PublishedInfo {
  std::string name;
  std::string device;
  dlpack::DataType dtype;
  std::vector<int64_t> shape;
  uint64_t bytes = 0;
};

struct DeviceList {
  std::vector<DeviceInfo> devices;
  std::map<std::string, std::string> absent;  ///< Back ends that have no device, and why.
  std::vector<PublishedInfo> published;
};

/// Lists the devices of this stack's agent, or of the agent of another host if `address` gives its
/// KEY@HOST:PORT.
Result<DeviceList> list_devices(const Stack& stack = {},
                                std::optional<std::string_view> address = {});

/// These convert between data types and names such as "float32", "bfloat16", "uint4" and
/// "float4_e2m1fn_x2".
std::string data_type_name(dlpack::DataType dtype);
Result<dlpack::DataType> parse_data_type(std::string_view name);

/// A dense row-major array in the agent's memory. It survives the crash of any kernel.
class Tensor {
 public:
  /// What `to_dlpack` hands out: this memory, a copy on the same device, or a copy on the host.
  enum class Export : uint8_t { kSame, kCopy, kCopyOnHost };

  [[nodiscard]] dlpack::DataType dtype() const;
  [[nodiscard]] std::span<const int64_t> shape() const;
  [[nodiscard]] uint64_t size_bytes() const;
  [[nodiscard]] bool read_only() const;
  /// Describes the tensor as it is mapped in this process. The result is valid while the tensor
  /// lives, and this does not wait for launches. A tensor on another host has the device type
  /// `kExtension`, and only its own `Device` can read it.
  [[nodiscard]] dlpack::Tensor describe() const;

  /// Returns part of the same memory, under another type and shape.
  [[nodiscard]] Result<Tensor> view(dlpack::DataType dtype, std::vector<int64_t> shape,
                                    uint64_t byte_offset = 0) const;

  // `copy_from`, `copy_to`, `zero` and `to_dlpack` each begin with `Device::synchronize`.

  /// Copies in the values of any view that has the same type and shape.
  Status copy_from(const dlpack::Tensor& source, uint64_t dlpack_flags = 0) const;
  /// Copies the values to `destination`, which is host memory of exactly `size_bytes()`.
  Status copy_to(std::span<std::byte> destination) const;
  Status zero() const;
  /// Exports the memory, or a copy of it, until the result's `deleter` is called. A tensor on
  /// another host is always exported as a copy on this one.
  [[nodiscard]] Result<dlpack::ManagedTensorVersioned*> to_dlpack(
      Export what = Export::kSame) const;

  struct Impl;
  explicit Tensor(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] const std::shared_ptr<const Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Names a tensor that exists only within one `Graph`. See `Graph::temporary`.
struct Temporary {
  uint64_t graph = 0;
  size_t index = 0;
};

/// A struct to pass to a kernel by value. Its size is checked at launch, and its members are not.
struct Struct {
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  static Struct of(const T& value, std::map<size_t, Tensor> pointers = {}) {
    return {std::string(reinterpret_cast<const char*>(&value), sizeof value), std::move(pointers)};
  }

  std::string bytes;
  /// The tensors that its pointer members are to point to, by each member's `offsetof`.
  std::map<size_t, Tensor> pointers{};
};

/// A value for a kernel's parameter. It must fit the parameter's type, which is checked at launch.
struct Argument {
  Argument(Tensor tensor) : value(std::move(tensor)) {}
  Argument(Temporary temporary) : value(temporary) {}
  Argument(std::nullptr_t) : value(nullptr) {}
  template <std::signed_integral T>
  Argument(T number) : value(int64_t{number}) {}
  template <std::unsigned_integral T>
  Argument(T number) : value(uint64_t{number}) {}
  template <std::floating_point T>
  Argument(T number) : value(static_cast<double>(number)) {}
  template <typename T>
    requires std::is_enum_v<T>
  Argument(T member) : Argument(static_cast<std::underlying_type_t<T>>(member)) {}
  Argument(Struct whole) : value(std::make_shared<const Struct>(std::move(whole))) {}

  std::variant<std::nullptr_t, int64_t, uint64_t, double, Tensor, Temporary,
               std::shared_ptr<const Struct>>
      value;
};

/// A point in a stream. If a fault discards the work before it, every call returns that error.
class Event {
 public:
  /// Whether the stream has reached it.
  [[nodiscard]] Result<bool> query() const;
  Status synchronize() const;
  /// Waits for both events, and returns the time from `start` to this one.
  [[nodiscard]] Result<std::chrono::nanoseconds> elapsed_since(const Event& start) const;

  struct Impl;
  explicit Event(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] const std::shared_ptr<const Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// A queue of work that runs in order, concurrently with that of other streams.
class Stream {
 public:
  /// Returns an event that is reached once the work queued so far has ended.
  [[nodiscard]] Result<Event> record() const;
  /// Holds back this stream's later work until `event`. Does not block the caller.
  Status wait(const Event& event) const;
  /// Whether the work queued so far has ended.
  [[nodiscard]] Result<bool> query() const;
  Status synchronize() const;

  struct Impl;
  explicit Stream(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] const std::shared_ptr<const Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

struct LaunchOptions {
  /// `grid` and `block` are required on a GPU, and refused on a CPU.
  std::optional<std::array<uint32_t, 3>> grid{};
  std::optional<std::array<uint32_t, 3>> block{};
  /// The dynamic shared memory of each block.
  uint32_t shared_bytes = 0;
  /// How long the kernel may run, counted from when it starts. The default is the agent's
  /// `launch_timeout`, and `milliseconds::max()` means no limit.
  std::optional<std::chrono::milliseconds> timeout{};
  /// If absent, the device's default stream.
  std::optional<Stream> stream{};
};

struct Parameter {
  enum class Kind : uint8_t { kScalar, kPointer, kConstPointer, kStruct };

  Kind kind = Kind::kScalar;
  /// The type of the scalar, or of what is pointed to. `kOpaqueHandle` accepts a tensor of any
  /// type. An enum has its underlying type, and a struct has a lane for each of its bytes.
  dlpack::DataType dtype;
};

/// Returns a text such as "const float32*", "int64" or "void*".
std::string to_string(const Parameter& parameter);

class Device;

/// A compiled function that is loaded on a device.
class Kernel {
 public:
  [[nodiscard]] Device device() const;
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] std::span<const Parameter> parameters() const;
  /// The names that the source gives the parameters. The result is empty if they are not known, as
  /// for a precompiled kernel or one that a macro defines.
  [[nodiscard]] std::span<const std::string> parameter_names() const;
  /// What the compiler printed, such as warnings, if this is C, C++ or CUDA built from source.
  [[nodiscard]] const std::string& log() const;

  /// Checks the arguments and queues the launch. It blocks only while 1,024 others are queued.
  ///
  /// A kernel that crashes (`KernelFault`) or overruns its time (`Timeout`) discards all the work
  /// that this `Device` had queued. The next call on each stream that lost work returns that error
  /// and does nothing else, and so does the next call of each thread that had queued the work.
  /// After that the stream works again.
  Status launch(std::span<const Argument> arguments, const LaunchOptions& options = {}) const;

  template <typename... Values>
  Status operator()(const Values&... values) const {
    return launch(std::array<Argument, sizeof...(Values)>{Argument(values)...});
  }

  struct Impl;
  explicit Kernel(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] const std::shared_ptr<const Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Launches that are checked once and then queued together, in order, any number of times.
class Graph {
 public:
  /// Adds scratch memory, whose contents last from the first node that takes it to the last.
  /// Temporaries whose lives do not overlap share memory.
  Result<Temporary> temporary(dlpack::DataType dtype, std::vector<int64_t> shape);
  /// Adds a launch as the next node, and returns its index. `options.stream` must be unset.
  Result<size_t> add(const Kernel& kernel, std::vector<Argument> arguments,
                     const LaunchOptions& options = {});
  /// Allocates the temporaries, and returns the bytes that they take. After this, no node or
  /// temporary can be added.
  Result<uint64_t> instantiate();
  /// Replaces a node's tensor or scalar argument. Launches that are already queued keep the old
  /// one.
  Status set_argument(size_t node, size_t index, Argument value);
  /// Queues every node, and first instantiates the graph if need be. Launches of one graph never
  /// overlap.
  Status launch(const std::optional<Stream>& stream = {});

  struct Impl;
  explicit Graph(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<Impl> impl_;
};

/// A model that AOTInductor compiled, or an ONNX model. Calls from several threads run at once,
/// over one copy of the weights.
class Model {
 public:
  /// The execution provider that runs an ONNX model, such as "CPUExecutionProvider". It is empty
  /// for any other model.
  [[nodiscard]] std::string_view provider() const;
  /// The devices given to `Device::open_first` that the model does not run on, and why. It leaves
  /// out those after the one that it does.
  [[nodiscard]] const std::map<std::string, std::string>& passed_over() const;

  /// Takes the model's tensors in the order that `stoker model inspect` lists them, and returns
  /// once its outputs are complete. An output that is None is an empty tensor of `kOpaqueHandle`.
  ///
  /// A wrong type, shape, stride or device is `InvalidArgument`, and nothing has run. An input that
  /// lies in a `Tensor` of this `Device` is used in place, after every stream's earlier
  /// launches. Any other is copied, and copied back if the model writes to it. A crash or timeout
  /// is as for `Kernel::launch`.
  [[nodiscard]] Result<std::vector<Tensor>> run(std::span<const dlpack::Tensor> inputs) const;

  struct Impl;
  explicit Model(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] const std::shared_ptr<Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

struct ModelOptions {
  /// The time limit of each call, as in `LaunchOptions`.
  std::optional<std::chrono::milliseconds> timeout{};
};

struct KernelSource {
  std::string text;
  std::string name;  ///< The function, such as "scale" or "ops::scale<float>".
  /// Further flags for the compiler.
  std::vector<std::string> options{};
  /// The texts of headers that the source may include, by name.
  std::map<std::string, std::string> headers{};
  /// The file that the text came from, if any. It names the source in errors, and the headers
  /// beside it can be included.
  std::string path{};
};

struct MemoryStats {
  struct Record {
    std::string action;  ///< "allocate", "free", "reserve", "release" or "refuse".
    uint64_t bytes = 0;
    /// The number by which errors name the buffer, or 0 if the record is not about one.
    uint64_t buffer = 0;
    std::string label;
    std::chrono::duration<double> time{};  ///< Since the device was opened.
  };

  uint64_t allocated_bytes = 0;
  uint64_t peak_allocated_bytes = 0;
  uint64_t reserved_bytes = 0;  ///< Allocated or cached. The quota applies to this.
  uint64_t quota_bytes = 0;
  uint64_t buffers = 0;
  uint64_t allocations = 0;
  uint64_t cache_hits = 0;
  std::vector<Record> history;  ///< The latest 1,024, oldest first.
};

struct DeviceOptions {
  /// In debug mode freed memory is not cached for reuse, and a launch that writes outside a buffer
  /// fails with an error that names the buffer.
  bool debug = false;
  /// A limit in bytes on this client's memory. It can only lower the agent's own.
  std::optional<uint64_t> memory_quota{};
  Stack stack{};
};

/// One client of one device, with its own executor process, memory and streams. The tensors and
/// kernels of one `open` are refused by another. Use `publish` to share a tensor.
class Device {
 public:
  /// `name` is "cpu", "cuda:1", or a back end and a UUID such as "cuda:GPU-8f6e...". Append
  /// "@KEY@HOST:PORT" for a device of another host.
  static Result<Device> open(std::string_view name, const DeviceOptions& options = {});
  /// Opens the first of the devices that works. If none does, the error gives the reason for each.
  static Result<Device> open_first(std::span<const std::string> names,
                                   const DeviceOptions& options = {});

  [[nodiscard]] const DeviceInfo& info() const;
  /// The names that `open_first` passed over, and why.
  [[nodiscard]] const std::map<std::string, std::string>& passed_over() const;

  /// Builds through the cache and the compile pool, and loads the result. The kernels of one source
  /// share a build, except for the instances of templates.
  [[nodiscard]] Result<Kernel> kernel(const KernelSource& source) const;
  /// Loads a binary built elsewhere. `signature` lists its C types, as "const float*, long".
  [[nodiscard]] Result<Kernel> load(std::string_view binary, const std::string& name,
                                    std::string_view signature) const;

  /// Loads a .pt2 archive or an ONNX file. Only an exported program needs Python, since it is first
  /// built as by `stoker model build`.
  [[nodiscard]] Result<Model> load_model(const std::string& path,
                                         const ModelOptions& options = {}) const;

  /// Allocates an uninitialised tensor. `label` names the buffer in faults and in the history of
  /// allocations.
  [[nodiscard]] Result<Tensor> empty(dlpack::DataType dtype, std::vector<int64_t> shape,
                                     std::string_view label = {}) const;
  /// Allocates a copy of any view. The view's producer must have finished writing it.
  [[nodiscard]] Result<Tensor> tensor(const dlpack::Tensor& source, uint64_t dlpack_flags = 0,
                                      std::string_view label = {}) const;
  /// Returns a tensor over the view's own memory, if the view is a dense part of one of this
  /// device's tensors.
  [[nodiscard]] std::optional<Tensor> find(const dlpack::Tensor& view) const;

  /// Synchronizes, then keeps an unchangeable copy in the agent for other processes,
  /// until it is unpublished or replaced or the agent stops.
  Status publish(std::string_view name, const dlpack::Tensor& source,
                 uint64_t dlpack_flags = 0) const;
  /// Maps a published tensor read-only. It stays valid whatever then becomes of the name.
  [[nodiscard]] Result<Tensor> attach(std::string_view name) const;
  /// Like `attach` for many tensors, in far fewer round trips.
  [[nodiscard]] Result<std::vector<Tensor>> attach_all(std::span<const std::string> names) const;
  Status unpublish(std::string_view name) const;

  /// Returns the stream that work goes to if no other is named.
  [[nodiscard]] Stream default_stream() const;
  /// Makes a new stream. `Overloaded` if the device has 16 besides the default one.
  [[nodiscard]] Result<Stream> stream() const;
  [[nodiscard]] Graph graph() const;
  /// Whether every stream's work has ended.
  [[nodiscard]] Result<bool> query() const;
  /// Waits for every stream. A failed launch is reported here at the latest.
  Status synchronize() const;

  /// Takes the device for this client alone, for timing kernels. It waits for other clients'
  /// running kernels, and none of theirs then starts until `release` or the agent's `hold_limit`.
  /// The error is `Overloaded` if the wait alone takes that long.
  Status hold() const;
  /// Ends a `hold`. The error is `Timeout` if the hold had already run out, in which case what was
  /// timed may have been disturbed.
  Status release() const;

  [[nodiscard]] Result<MemoryStats> memory_stats() const;
  /// Returns cached memory to the system.
  Status empty_cache() const;
  /// Ends the executor and frees everything now. Memory that `to_dlpack` has exported stays mapped.
  void close() const;

  struct Impl;
  explicit Device(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace stoker
