#include "api.h"

#include <dlfcn.h>

#include "failure.h"

namespace stoker::vulkan {

Api::Api() {
  void* const loader = ::dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      loader != nullptr ? ::dlsym(loader, "vkGetInstanceProcAddr") : nullptr);
  if (find == nullptr) {
    throw Failure(STOKER_UNAVAILABLE, "this host has no Vulkan loader (libvulkan.so.1)");
  }
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pApplicationName = "Stoker",
                                      .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo wanted{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                    .pApplicationInfo = &application};
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  const VkResult created = create(&wanted, nullptr, &instance);
  if (created == VK_ERROR_INCOMPATIBLE_DRIVER) {
    throw Failure(STOKER_UNAVAILABLE, "this host has no Vulkan driver");
  }
  check(created, "start Vulkan");
#define STOKER_FIND(name) name = reinterpret_cast<PFN_vk##name>(find(instance, "vk" #name));
  STOKER_VULKAN_FUNCTIONS(STOKER_FIND)
#undef STOKER_FIND
  if (GetBufferDeviceAddress == nullptr) {
    throw Failure(STOKER_UNAVAILABLE, "this host's Vulkan loader is older than 1.2");
  }
}

void check(VkResult result, std::string_view what) {
  switch (result) {
    case VK_SUCCESS:
      return;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
      throw Failure(STOKER_OUT_OF_MEMORY, "cannot ", what, ": the Vulkan driver is out of memory");
    case VK_ERROR_DEVICE_LOST:
      // Vulkan means that this process's logical device is lost. A new executor can open the GPU
      // again, so this is a kernel's fault and not `STOKER_DEVICE_LOST`.
      throw Failure(STOKER_KERNEL_FAULT,
                    "the driver reported VK_ERROR_DEVICE_LOST, as it does after a bad address or "
                    "a kernel that outlasts its own watchdog");
    default:
      throw Failure(STOKER_UNAVAILABLE, "cannot ", what, ": VkResult ", int{result});
  }
}

}  // namespace stoker::vulkan
