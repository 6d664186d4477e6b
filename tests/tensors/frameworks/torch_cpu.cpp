// The part of PyTorch's libtorch_cpu.so that the collector touches, under the same names.
#include <array>
#include <cstdint>
#include <map>
#include <memory>

namespace at {
struct RecordFunction {
  const char* name() const;
  const char* text;
};

const char* RecordFunction::name() const { return text; }

struct RecordFunctionCallback {
  std::unique_ptr<int> (*start)(const RecordFunction&);
  void (*end)(const RecordFunction&, int*);
  double sampling;
  std::array<bool, 10> scopes;
  bool inputs, outputs, ids;
};

static std::map<uint64_t, RecordFunctionCallback> callbacks;

uint64_t addGlobalCallback(RecordFunctionCallback callback) {
  static uint64_t latest;
  callbacks[++latest] = callback;
  return latest;
}

void removeCallback(uint64_t handle) { callbacks.erase(handle); }
}  // namespace at

extern "C" void run_operator(const char* name, int scope, void (*body)()) {
  at::RecordFunction function{name};
  std::map<uint64_t, std::unique_ptr<int>> contexts;
  for (auto& [handle, callback] : at::callbacks)
    if (callback.scopes[scope] && callback.sampling == 1) contexts[handle] = callback.start(function);
  body();
  for (auto& [handle, context] : contexts) at::callbacks[handle].end(function, context.get());
}

extern "C" int count_callbacks() { return at::callbacks.size(); }
