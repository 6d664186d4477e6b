// The part of PyTorch's libc10_cuda.so that the collector touches, under the same names.
// torch/_C.py decides what happens, and this tells the trackers, under a lock and without the GIL.
#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace c10::CachingDeviceAllocator {
struct TraceEntry {
  int action;
  int8_t device;
  size_t address;
  std::shared_ptr<void> context;
  size_t stream, size;
  std::pair<uint64_t, uint64_t> pool;
};
}  // namespace c10::CachingDeviceAllocator

namespace c10::cuda::CUDACachingAllocator {
using Tracker = std::function<void(const CachingDeviceAllocator::TraceEntry&)>;

struct CUDAAllocator {
  virtual void attachAllocatorTraceTracker(Tracker) {}
};

namespace Native {
struct __attribute__((visibility("hidden"))) NativeCachingAllocator : CUDAAllocator {
  void attachAllocatorTraceTracker(Tracker tracker) override;
  std::mutex mutex;
  std::vector<Tracker> trackers;
};

void NativeCachingAllocator::attachAllocatorTraceTracker(Tracker tracker) {
  std::lock_guard lock(mutex);
  trackers.push_back(tracker);
}

static NativeCachingAllocator instance;
}  // namespace Native

std::atomic<CUDAAllocator*> allocator{&Native::instance};
}  // namespace c10::cuda::CUDACachingAllocator

using namespace c10::cuda::CUDACachingAllocator;

extern "C" void tell(int action, int device, size_t address, size_t size, size_t stream,
                     uint64_t pool) {
  std::lock_guard lock(Native::instance.mutex);
  for (auto& tracker : Native::instance.trackers)
    tracker({action, int8_t(device), address, nullptr, stream, size, {0, pool}});
}

// As memory_stats does, called with the GIL held.
extern "C" void take_lock() { std::lock_guard lock(Native::instance.mutex); }

extern "C" void replace_allocator() { allocator = new CUDAAllocator; }

// Allocates where the autograd engine would: on a named thread that has no Python frames.
extern "C" void tell_from_autograd(size_t address, size_t size) {
  size_t block[] = {address, size};
  auto run = [](void* argument) -> void* {
    pthread_setname_np(pthread_self(), "pt_autograd_0");
    auto* block = static_cast<size_t*>(argument);
    tell(0, 0, block[0], block[1], 0, 0);
    return nullptr;
  };
  pthread_t thread;
  pthread_create(&thread, nullptr, run, block);
  pthread_join(thread, nullptr);
}
