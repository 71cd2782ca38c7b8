#include "common/result.h"

#include <system_error>

namespace stoker {
namespace {

Code code_of(int number) {
  switch (number) {
    case ENOENT:
    case ESRCH:
      return Code::kNotFound;
    case EEXIST:
    case ENOTEMPTY:
    case EADDRINUSE:
      return Code::kAlreadyExists;
    case EACCES:
    case EPERM:
    case EROFS:
      return Code::kPermissionDenied;
    case ENOTDIR:
    case EISDIR:
    case ENAMETOOLONG:
    case ELOOP:
    case ENOEXEC:
    case E2BIG:
      return Code::kInvalidArgument;
    case ENOMEM:
      return Code::kOutOfMemory;
    case EAGAIN:
    case EMFILE:
    case ENFILE:
      return Code::kOverloaded;
    case ETIMEDOUT:
      return Code::kTimeout;
    case ECONNREFUSED:
    case ECONNRESET:
    case EPIPE:
      return Code::kUnavailable;
    case ENOSYS:
    case EOPNOTSUPP:
      return Code::kUnsupported;
    default:
      return Code::kStorageError;
  }
}

}  // namespace

std::string_view name_of(Code code) {
  switch (code) {
    case Code::kInternal:
      return "Internal";
    case Code::kInvalidArgument:
      return "InvalidArgument";
    case Code::kNotFound:
      return "NotFound";
    case Code::kAlreadyExists:
      return "AlreadyExists";
    case Code::kPermissionDenied:
      return "PermissionDenied";
    case Code::kUnsupported:
      return "Unsupported";
    case Code::kOverloaded:
      return "Overloaded";
    case Code::kOutOfMemory:
      return "OutOfMemory";
    case Code::kTimeout:
      return "Timeout";
    case Code::kUnavailable:
      return "Unavailable";
    case Code::kCancelled:
      return "Cancelled";
    case Code::kCorrupt:
      return "Corrupt";
    case Code::kStorageError:
      return "StorageError";
    case Code::kCompileError:
      return "CompileError";
    case Code::kKernelFault:
      return "KernelFault";
    case Code::kDeviceLost:
      return "DeviceLost";
    case Code::kOutage:  // When you add a code, update `kLastCode` too.
      return "Outage";
  }
  return "Internal";
}

Error detail::format_error(Code code, fmt::string_view format, fmt::format_args args) {
  return {code, fmt::vformat(format, args)};
}

Error system_error(int number, std::string_view what) {
  return fail(code_of(number), "{}: {}", what, std::generic_category().message(number));
}

Error within(std::string_view context, const Error& error) {
  return fail(error.code, "{}: {}", context, error.message);
}

}  // namespace stoker
