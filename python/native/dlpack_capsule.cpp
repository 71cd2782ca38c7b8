#include "python/native/dlpack_capsule.h"

namespace stoker::python {
namespace {

using Legacy = dlpack::ManagedTensor;
using Versioned = dlpack::ManagedTensorVersioned;

template <class Managed>
constexpr const char* kName = std::is_same_v<Managed, Legacy> ? "dltensor" : "dltensor_versioned";
template <class Managed>
constexpr const char* kUsedName =
    std::is_same_v<Managed, Legacy> ? "used_dltensor" : "used_dltensor_versioned";

template <class Managed>
void give_back(Managed* managed) {
  // A deleter may run Python code, so any exception that is being raised is set aside meanwhile.
  const nb::error_scope pending;
  if (managed->deleter != nullptr) {
    managed->deleter(managed);
  }
}

template <class Managed>
Managed* unused_contents(PyObject* capsule) {
  return PyCapsule_IsValid(capsule, kName<Managed>) != 0
             ? static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName<Managed>))
             : nullptr;
}

template <class Managed>
std::shared_ptr<Managed> take(nb::handle capsule) {
  Managed* managed = unused_contents<Managed>(capsule.ptr());
  if (managed == nullptr) {
    return nullptr;
  }
  PyCapsule_SetName(capsule.ptr(), kUsedName<Managed>);
  return {managed, give_back<Managed>};
}

template <class Managed>
nb::object wrap(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, kName<Managed>, [](PyObject* dying) {
    if (Managed* unused = unused_contents<Managed>(dying)) {
      give_back(unused);
    }
  });
  if (capsule == nullptr) {
    give_back(managed);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

}  // namespace

BorrowedTensor consume_capsule(nb::handle capsule) {
  if (const auto managed = take<Versioned>(capsule)) {
    if (managed->version.major != dlpack::kMajorVersion) {
      raise(fail(Code::kUnsupported, "the tensor is of DLPack {}.{}, and Stoker reads {}.x",
                 managed->version.major, managed->version.minor, dlpack::kMajorVersion));
    }
    return {{managed, &managed->dl_tensor}, managed->flags};
  }
  if (const auto managed = take<Legacy>(capsule)) {
    return {{managed, &managed->dl_tensor}};
  }
  raise(fail(Code::kInvalidArgument, "this is not a DLPack capsule, or it has been used already"));
}

dlpack::Device device_in_capsule(nb::handle capsule) {
  if (const auto* managed = unused_contents<Versioned>(capsule.ptr());
      managed != nullptr && managed->version.major == dlpack::kMajorVersion) {
    return managed->dl_tensor.device;
  }
  const auto* legacy = unused_contents<Legacy>(capsule.ptr());
  return legacy != nullptr ? legacy->dl_tensor.device : dlpack::Device{};
}

nb::object make_capsule(Versioned* tensor, bool versioned) {
  if (versioned) {
    return wrap(tensor);
  }
  return wrap(new Legacy{tensor->dl_tensor, tensor, [](Legacy* legacy) {
                           auto* inner = static_cast<Versioned*>(legacy->manager_ctx);
                           inner->deleter(inner);
                           delete legacy;
                         }});
}

}  // namespace stoker::python
