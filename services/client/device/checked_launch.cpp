#include "services/client/device/checked_launch.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "services/client/device/signature.h"

namespace stoker::agent {
namespace {

using dlpack::TypeCode;

Error refuse(std::string why) { return {Code::kInvalidArgument, std::move(why)}; }

template <class Integer>
Result<uint64_t> encode_integer(dlpack::DataType dtype, Integer value) {
  const unsigned bits = dtype.code == TypeCode::kBool ? 1 : dtype.bits;
  const bool is_signed = dtype.code == TypeCode::kInt;
  const uint64_t most = ~uint64_t{0} >> (64 - bits + (is_signed ? 1 : 0));
  const int64_t least = is_signed ? -static_cast<int64_t>(most) - 1 : 0;
  if (std::cmp_less(value, least) || std::cmp_greater(value, most)) {
    return refuse(fmt::format("{} does not fit", value));
  }
  return static_cast<uint64_t>(value);
}

Result<uint64_t> encode_float(dlpack::DataType dtype, double value) {
  if (dtype.bits == 64) {
    return std::bit_cast<uint64_t>(value);
  }
  const auto narrow = static_cast<float>(value);
  if (std::isinf(narrow) && !std::isinf(value)) {
    return refuse(fmt::format("{} does not fit", value));
  }
  return uint64_t{std::bit_cast<uint32_t>(narrow)};
}

Result<uint64_t> encode_scalar(dlpack::DataType dtype, const Argument& argument) {
  return std::visit(
      [&]<class Value>(const Value& value) -> Result<uint64_t> {
        if constexpr (std::is_arithmetic_v<Value>) {
          if (dtype.code == TypeCode::kFloat) {
            return encode_float(dtype, static_cast<double>(value));
          }
          if constexpr (std::is_integral_v<Value>) {
            return encode_integer(dtype, value);
          } else {
            return refuse(fmt::format("it was given the floating-point number {}", value));
          }
        } else {
          return refuse("it was not given a number");
        }
      },
      argument.value);
}

Result<QueuedArgument> encode(const Kernel::Impl& kernel, const Parameter& parameter,
                              const Argument& argument, KeepAlive& keep_alive) {
  if (parameter.kind == Parameter::Kind::kScalar) {
    STOKER_ASSIGN(const uint64_t word, encode_scalar(parameter.dtype, argument));
    return QueuedArgument{word, 0, 0, 0};
  }
  if (std::holds_alternative<std::nullptr_t>(argument.value)) {
    return QueuedArgument{};
  }
  const auto* given = std::get_if<Tensor>(&argument.value);
  if (given == nullptr) {
    return refuse(std::holds_alternative<Temporary>(argument.value)
                      ? "it was given a temporary outside its graph"
                  : std::holds_alternative<std::shared_ptr<const Struct>>(argument.value)
                      ? "it was given a struct and not a tensor"
                      : "it was given a number and not a tensor");
  }
  const Tensor::Impl& tensor = *given->impl();
  if (tensor.device != kernel.device) {
    return wrong_device_error("the tensor");
  }
  if (!accepts(parameter, tensor.layout.dtype)) {
    return refuse("it was given a tensor of " + tensor.layout.describe());
  }
  if (tensor.buffer->read_only && parameter.kind == Parameter::Kind::kPointer) {
    return refuse("it was given a read-only tensor; declare it const, or pass a copy");
  }
  keep_alive.push_back(tensor.buffer);
  return QueuedArgument{tensor.buffer->offset + tensor.offset, tensor.buffer->segment,
                        tensor.layout.bytes, tensor.buffer->handle};
}

/// Checks a tensor that the device binds as a range of a buffer, as Vulkan does, instead of
/// reaching it by address. Such a range has limits on its size and alignment.
Status check_bound(const KernelLimits& limits, const QueuedArgument& tensor) {
  if (tensor.extent > limits.bound_bytes) {
    return refuse(
        fmt::format("the tensor has {}, and the device binds at most {}; pass views of "
                    "its parts",
                    Bytes{tensor.extent}, Bytes{limits.bound_bytes}));
  }
  if (tensor.extent != 0 && tensor.value % std::max<uint64_t>(limits.bound_alignment, 1) != 0) {
    return refuse(
        fmt::format("the view does not start at a multiple of {} bytes, as the device "
                    "needs; pass a copy",
                    limits.bound_alignment));
  }
  return {};
}

/// Adds a struct to the launch, as one argument for each 8 of its bytes.
Status append_struct(const Kernel::Impl& kernel, const Parameter& parameter,
                     const Argument& argument, CheckedLaunch& launch) {
  const auto* held = std::get_if<std::shared_ptr<const Struct>>(&argument.value);
  if (held == nullptr) {
    return refuse("it was not given a struct");
  }
  const auto& [bytes, pointers] = **held;
  if (bytes.size() != size_of(parameter)) {
    return refuse(fmt::format("it was given one of {}; check its members' types and its padding",
                              bytes.size()));
  }
  const std::span words = std::span(launch.command.arguments)
                              .subspan(launch.command.argument_count, (bytes.size() + 7) / 8);
  for (std::size_t i = 0; i < words.size(); ++i) {
    bytes.copy(reinterpret_cast<char*>(&words[i].value), 8, 8 * i);
  }
  // The type that a member points to is not known, so it takes any tensor.
  constexpr Parameter kMember{Parameter::Kind::kConstPointer, {TypeCode::kOpaqueHandle, 0, 1}};
  for (const auto& [offset, tensor] : pointers) {
    if (offset % 8 != 0 || offset / 8 >= bytes.size() / 8) {
      return refuse(fmt::format("it was given a tensor at byte {}, where no pointer fits", offset));
    }
    STOKER_ASSIGN(words[offset / 8], encode(kernel, kMember, tensor, launch.keep_alive));
  }
  launch.command.argument_count += words.size();
  return {};
}

Status append_argument(const Kernel::Impl& kernel, std::size_t index, const Argument& argument,
                       CheckedLaunch& launch) {
  const Parameter& parameter = kernel.parameters[index];
  if (parameter.kind == Parameter::Kind::kStruct) {
    return append_struct(kernel, parameter, argument, launch);
  }
  STOKER_ASSIGN(const auto encoded, encode(kernel, parameter, argument, launch.keep_alive));
  if (((kernel.limits.bound_pointers >> index) & 1) != 0) {
    STOKER_TRY(check_bound(kernel.limits, encoded));
  }
  launch.command.arguments[launch.command.argument_count++] = encoded;
  return {};
}

Status check_extents(std::string_view what, const std::array<uint32_t, 3>& given,
                     const std::array<uint32_t, 3>& most) {
  for (std::size_t axis = 0; axis < given.size(); ++axis) {
    if (given[axis] == 0 || given[axis] > most[axis]) {
      return refuse(fmt::format("the {} ({}) must be from (1, 1, 1) to ({})", what,
                                fmt::join(given, ", "), fmt::join(most, ", ")));
    }
  }
  return {};
}

Status encode_grid(const Kernel::Impl& kernel, const LaunchOptions& options,
                   QueuedCommand& command) {
  const DeviceInfo& device = kernel.device->info;
  if (device.max_block_threads == 0) {
    return options.grid || options.block || options.shared_bytes != 0
               ? refuse(device.name + " takes no grid, block or shared memory")
               : Status();
  }
  const std::array<uint32_t, 3>& fixed = kernel.limits.block;
  const bool is_fixed = fixed[0] != 0;
  if (!options.grid || (!options.block && !is_fixed)) {
    return refuse(device.name + (is_fixed ? " needs a grid" : " needs a grid and a block"));
  }
  command.grid = *options.grid;
  command.block = options.block.value_or(fixed);
  STOKER_TRY(check_extents("grid", command.grid, device.max_grid));
  if (is_fixed && command.block != fixed) {
    return refuse(fmt::format("it was built for the block ({}), and not ({}); leave the block out",
                              fmt::join(fixed, ", "), fmt::join(command.block, ", ")));
  }
  command.shared_bytes = options.shared_bytes;
  STOKER_TRY(check_extents("block", command.block, device.max_block));
  const auto [most_threads, most_shared] =
      kernel.limits.block_threads != 0
          ? std::pair(kernel.limits.block_threads, kernel.limits.shared_bytes)
          : std::pair(device.max_block_threads, device.max_shared_bytes);
  if (const uint64_t threads = uint64_t{command.block[0]} * command.block[1] * command.block[2];
      threads > most_threads) {
    return refuse(fmt::format("the block has {} threads, and on {} this kernel can have {}",
                              threads, device.name, most_threads));
  }
  if (options.shared_bytes > most_shared) {
    return refuse(fmt::format("it asks for {} bytes of shared memory, and on {} it can have {}",
                              options.shared_bytes, device.name, most_shared));
  }
  return {};
}

}  // namespace

Result<uint32_t> encode_timeout(const Device::Impl& device,
                                std::optional<std::chrono::milliseconds> timeout) {
  if (!timeout) {
    return device.launch_timeout_ms;
  }
  const auto count = timeout->count();
  if (count <= 0) {
    return refuse("the timeout must be above zero");
  }
  return count > std::numeric_limits<uint32_t>::max() ? 0 : static_cast<uint32_t>(count);
}

std::shared_ptr<const uint64_t> own_kernel(std::shared_ptr<AgentSession> session, uint64_t handle) {
  return {new uint64_t(handle), [session = std::move(session)](const uint64_t* owned) {
            rpc::Request<schema::AgentFree> free;
            free->initKernels(1).set(0, *owned);
            std::ignore = session->call<schema::AgentFree>(free);
            delete owned;
          }};
}

Result<CheckedLaunch> check_launch(const Kernel::Impl& kernel, std::span<const Argument> arguments,
                                   const LaunchOptions& options) {
  if (arguments.size() != kernel.parameters.size()) {
    return fail(Code::kInvalidArgument, "kernel {}({}) takes {} arguments, and was given {}",
                kernel.name, describe_all(kernel.parameters), kernel.parameters.size(),
                arguments.size());
  }
  CheckedLaunch launch{.command = {.operation = Operation::kLaunch}};
  launch.keep_alive.reserve(arguments.size() + 1);
  launch.keep_alive.push_back(kernel.handle);
  launch.command.kernel = *kernel.handle;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (const Status added = append_argument(kernel, i, arguments[i], launch); !added) {
      return fail(Code::kInvalidArgument, "argument {} of kernel {} is {}, but {}", i, kernel.name,
                  describe(kernel.parameters[i]), added.error().message);
    }
  }
  const Status grid = encode_grid(kernel, options, launch.command);
  const Result<uint32_t> timeout = encode_timeout(*kernel.device, options.timeout);
  if (!grid || !timeout) {
    return within("cannot launch kernel " + kernel.name, grid ? timeout.error() : grid.error());
  }
  launch.command.timeout_ms = *timeout;
  return launch;
}

}  // namespace stoker::agent
