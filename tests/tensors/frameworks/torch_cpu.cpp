// The part of PyTorch's libtorch_cpu.so that the collector touches, under the same names.
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace c10 {
struct UndefinedTensorImpl { static char _singleton; };
char UndefinedTensorImpl::_singleton;
}  // namespace c10

namespace at {
struct RecordFunction;

struct RecordFunctionCallback {
  std::unique_ptr<int> (*start)(const RecordFunction&);
  void (*end)(const RecordFunction&, int*);
  double sampling;
  std::array<bool, 10> scopes;
  bool inputs, outputs, ids;
};

struct RecordFunction {
  const char* name() const;
  const char* text;
  int64_t sequence;
  const void* inputs;
  size_t count;
  std::vector<RecordFunctionCallback> callbacks;
};

const char* RecordFunction::name() const { return text; }

static std::mutex mutex;
static std::map<uint64_t, RecordFunctionCallback> callbacks;

uint64_t addGlobalCallback(RecordFunctionCallback callback) {
  static uint64_t latest;
  std::lock_guard lock(mutex);
  callbacks[++latest] = callback;
  return latest;
}

void removeCallback(uint64_t handle) {
  std::lock_guard lock(mutex);
  callbacks.erase(handle);
}
}  // namespace at

extern "C" at::RecordFunction* begin_operator(const char* name, int scope, int64_t sequence, const void* inputs, size_t count) {
  auto function = new at::RecordFunction{name, sequence};
  {
    std::lock_guard lock(at::mutex);
    for (auto& [handle, callback] : at::callbacks)
      if (callback.scopes[scope] && callback.sampling == 1) function->callbacks.push_back(callback);
  }
  for (auto& callback : function->callbacks)
    if (callback.inputs) function->inputs = inputs, function->count = count;
  for (auto& callback : function->callbacks) callback.start(*function);
  // The inputs are gone by the end.
  function->inputs = nullptr;
  return function;
}

extern "C" void end_operator(at::RecordFunction* function) {
  for (auto& callback : function->callbacks)
    if (callback.end) callback.end(*function, nullptr);
  delete function;
}

extern "C" int count_callbacks() {
  std::lock_guard lock(at::mutex);
  return at::callbacks.size();
}
