// An ONNX Runtime custom operator: x * x * factor + OFFSET.
// The Python wheel has no headers, so the C API is reached by each function's place in its table, which never changes.
#include <cstddef>
#include <cstdint>

enum Slot {
  CreateDomain = 26, AddToDomain = 27, AddDomain = 28, TensorData = 51, Rank = 61, Sizes = 62, ElementCount = 64,
  TensorInfo = 65, FloatAttribute = 85, KernelInput = 90, KernelOutput = 91, ReleaseInfo = 99,
};
static void* const* api;
template <typename... Args> void* call(Slot slot, Args... args) { return ((void* (*)(Args...))api[slot])(args...); }

static void* create(void*, void*, void* info) {
  auto* factor = new float;
  call(FloatAttribute, info, "factor", factor);
  return factor;
}

static void compute(float* factor, void* context) {
  void *input, *output, *info;
  float *x, *y;
  size_t rank, count;
  int64_t sizes[8];
  call(KernelInput, context, size_t(0), &input);
  call(TensorInfo, input, &info);
  call(Rank, info, &rank);
  call(Sizes, info, sizes, rank);
  call(ElementCount, info, &count);
  call(ReleaseInfo, info);
  call(KernelOutput, context, size_t(0), sizes, rank, &output);
  call(TensorData, input, &x);
  call(TensorData, output, &y);
  for (size_t i = 0; i < count; ++i) y[i] = x[i] * x[i] * *factor + OFFSET;
}

static size_t one() { return 1; }  // One input, one output, and the code of float32.
static size_t zero() { return 0; }  // Required, and in the default memory.
static const char* name() { return "ScaledSquare"; }
static const char* provider() { return nullptr; }
static void destroy(float* factor) { delete factor; }

static struct { uint32_t version; void* functions[32]; } op = {
    13, {(void*)create, (void*)name, (void*)provider, (void*)one, (void*)one, (void*)one, (void*)one, (void*)compute,
        (void*)destroy, (void*)zero, (void*)zero, (void*)zero}};

extern "C" void* RegisterCustomOps(void* options, void* const* (*const* base)(uint32_t)) {
  api = base[0](1);
  void* domain;
  call(CreateDomain, "example", &domain);
  call(AddToDomain, domain, &op);
  return call(AddDomain, options, domain);
}
