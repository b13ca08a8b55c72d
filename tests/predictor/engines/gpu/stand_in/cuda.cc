// Stands in for NVIDIA's libraries, so that ONNX Runtime's real CUDA provider runs without a GPU.
//
// There are two devices, whose memory is the host's. Copies and float matrix products are real, convolutions fail,
// and other kernels do nothing. Queued work runs as late as CUDA allows: only when something waits for its stream.
// What the provider imports and this file lacks is generated, and returns success.

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kDevices = 2, kNone = -1, kPageable = -2;
constexpr size_t kMemory = 16ul << 30, kAlignment = 512;
enum Status { kSuccess = 0, kNotWhileCapturing = 900 };

using Work = std::function<void()>;
using Queue = std::vector<Work>;
struct Stream {
  int device;
  Queue queue;
  Queue* captured = nullptr;
};
struct Handle {  // Of cuBLAS or cuDNN.
  Stream* stream = nullptr;
  std::atomic<int> users = 0;
};
struct Block {
  size_t bytes;
  int device;  // kNone for pinned host memory.
};

// Never destroyed, since the provider still calls at exit.
auto& mutex = *new std::recursive_mutex;
auto& streams = *new std::set<Stream*>;
auto& blocks = *new std::map<const char*, Block>;
auto& numbers = *new std::map<std::string, long>;  // What the tests read and set.
Stream* const default_streams = new Stream[kDevices]{{0}, {1}};
std::thread::id capturing_thread;
thread_local int context = kNone;

#define LOCKED std::lock_guard<std::recursive_mutex> lock(mutex)

long& number(const std::string& name, int device) { return numbers[name + " " + std::to_string(device)]; }

// As in CUDA, a thread that has chosen no device opens the first.
int current_device() {
  if (context == kNone) context = 0;
  number("calls on", context)++;
  return context;
}

Stream* resolved(Stream* stream) { return size_t(stream) > 2 ? stream : &default_streams[current_device()]; }

void finish(Stream* stream) {
  Queue queue;
  queue.swap(stream->queue);
  for (auto& work : queue) work();
}

// The default stream goes last, since the others need not wait for it.
void finish_device(int device) {
  for (Stream* stream : streams)
    if (stream->device == device) finish(stream);
  finish(&default_streams[device]);
}

int enqueue(Stream* given, Work work) {
  LOCKED;
  Stream* stream = resolved(given);
  (stream->captured ? *stream->captured : stream->queue).push_back(work);
  return kSuccess;
}

bool disturbs_capture() {
  bool disturbs = capturing_thread != std::thread::id() && capturing_thread != std::this_thread::get_id();
  numbers["calls during a capture"] += disturbs;
  return disturbs;
}

int device_of(const void* address) {
  auto block = blocks.upper_bound((const char*)address);
  if (block-- == blocks.begin() || address >= block->first + block->second.bytes) return kPageable;
  return block->second.device;
}

bool is_pageable(const void* address) { return device_of(address) == kPageable; }
bool is_on_host(const void* address) { return device_of(address) < 0; }

int allocate(void** address, size_t bytes, bool on_device) {
  LOCKED;
  if (disturbs_capture()) return kNotWhileCapturing;
  int device = current_device();
  *address = aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
  blocks[(char*)*address] = {bytes, on_device ? device : kNone};
  if (on_device) {
    number("bytes on", device) += bytes;
    number("most bytes on", device) = std::max(number("most bytes on", device), number("bytes on", device));
  }
  return kSuccess;
}

int release(void* address) {
  LOCKED;
  finish_device(current_device());
  if (auto block = blocks.extract((char*)address)) {
    if (block.mapped().device != kNone) number("bytes on", block.mapped().device) -= block.mapped().bytes;
    free(address);
  }
  return kSuccess;
}

// Lingers if asked, so that threads which share a handle meet in it.
void use(Handle* handle) {
  bool is_shared = handle->users++;
  long microseconds;
  {
    LOCKED;
    numbers["handle uses"]++;
    numbers["shared handle uses"] += is_shared;
    numbers["last stream"] = long(handle->stream);
    microseconds = numbers["microseconds in a handle"];
  }
  if (microseconds) usleep(microseconds);
  handle->users--;
}

int created(Handle** handle) {
  LOCKED;
  current_device();
  *handle = new Handle;
  return kSuccess;
}

int written(int* target, int value) {
  *target = value;
  return kSuccess;
}

int setting(const char* name, int usual) {
  LOCKED;
  return numbers.count(name) ? numbers[name] : usual;
}

}  // namespace

extern "C" {

// For the tests

long stand_in_get(const char* name) {
  LOCKED;
  return numbers.count(name) ? numbers[name] : 0;
}
void stand_in_set(const char* name, long value) {
  LOCKED;
  numbers[name] = value;
}
void stand_in_reset() {
  LOCKED;
  numbers.clear();
  for (auto& [address, block] : blocks) number("bytes on", block.device) += block.bytes;
}

// The driver

int cuInit(int) { return setting("driver status", kSuccess); }
int cuDriverGetVersion(int* version) { return written(version, setting("driver version", 13000)); }
int cuDeviceGetCount(int* count) { return written(count, kDevices); }
int cuCtxGetCurrent(long* handle) {
  *handle = context + 1;
  return kSuccess;
}
int cuCtxSetCurrent(long handle) { return written(&context, handle - 1); }
int cuModuleLoadData(long* module, const char* ptx) {
  LOCKED;
  if (int status = strstr(ptx, ".entry") ? setting("compiler status", kSuccess) : 1) return status;
  number("modules on", *module = current_device())++;
  ++*module;
  return kSuccess;
}
int cuModuleGetFunction(long* kernel, long module, const char*) {
  *kernel = module;
  return kSuccess;
}
int cuModuleUnload(long module) {
  LOCKED;
  number("modules on", module - 1)--;
  return kSuccess;
}
// Ours take the address of their weights first, and that of their output third.
int cuLaunchKernel(long kernel, int, int, int, int, int, int, int, Stream* stream, char*** arguments, void*) {
  LOCKED;
  int device = current_device();
  bool is_placed = device_of(*arguments[0]) == device && device_of(*arguments[2]) == device;
  if (kernel - 1 != device || !is_placed || !streams.count(stream) || stream->device != device) return 1;
  numbers["launches"]++;
  numbers["last stream"] = long(stream);
  return setting("launch status", kSuccess);
}

// Devices

int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return written(version, 13000); }
int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int* device) { return written(device, context == kNone ? 0 : context); }
int cudaSetDevice(int device) {
  LOCKED;
  context = device;
  current_device();
  return kSuccess;
}
int cudaDeviceGetAttribute(int* value, int attribute, int) {
  int capability = setting("compute capability", 80);
  enum { kWarpSize = 10, kMajor = 75, kMinor = 76 };
  if (attribute == kMajor) return written(value, capability / 10);
  if (attribute == kMinor) return written(value, capability % 10);
  return written(value, attribute == kWarpSize ? 32 : 1024);
}
int cudaGetDeviceProperties(char* properties, int) {
  // By their offsets in CUDA 13's cudaDeviceProp.
  struct { int offset, value; } fields[] = {
      {296, 49152},                               // Shared memory
      {304, 65536}, {308, 32},                    // Registers, and the warp's size
      {320, 1024}, {324, 1024}, {328, 1024}, {332, 64},  // Threads in a block
      {336, 1 << 30}, {340, 65535}, {344, 65535},  // Blocks in a grid
      {360, 8}, {384, 108},                       // Compute capability, and processors
  };
  memset(properties, 0, 700);
  for (int offset = 388; offset < 700; offset += 4) *(int*)(properties + offset) = 2048;  // No limit may be 0.
  for (auto [offset, value] : fields) *(int*)(properties + offset) = value;
  *(size_t*)(properties + 288) = kMemory;
  return kSuccess;
}
int cudaGetDeviceProperties_v2(char* properties, int device) { return cudaGetDeviceProperties(properties, device); }
int cudaDeviceSynchronize() {
  LOCKED;
  if (disturbs_capture()) return kNotWhileCapturing;
  number("waits for", current_device())++;
  finish_device(context);
  return kSuccess;
}
const char* cudaGetErrorString(int) { return "an error of the stand-in"; }
const char* cudaGetErrorName(int status) { return cudaGetErrorString(status); }
void** __cudaRegisterFatBinary(void*) { return new void*; }

// Memory

int cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes, true); }
int cudaMallocHost(void** address, size_t bytes) { return allocate(address, bytes, false); }
int cudaHostAlloc(void** address, size_t bytes, int) { return allocate(address, bytes, false); }
int cudaFree(void* address) { return release(address); }
int cudaFreeHost(void* address) { return release(address); }
int cudaMemGetInfo(size_t* free_bytes, size_t* total) {
  LOCKED;
  *total = kMemory;
  *free_bytes = kMemory - number("bytes on", current_device());
  return kSuccess;
}
int cudaMemsetAsync(void* target, int value, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { memset(target, value, bytes); });
}
int cudaMemset(void* target, int value, size_t bytes) { return cudaMemsetAsync(target, value, bytes, nullptr); }
// The addresses decide a copy's direction, which a caller may leave open.
int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int, Stream* stream) {
  LOCKED;
  numbers["copies"]++;
  if (is_pageable(source) && !is_on_host(target) && !resolved(stream)->captured) {
    std::string staged((const char*)source, bytes);  // Pageable memory is read at once, and arrives later.
    return enqueue(stream, [=] { memcpy(target, staged.data(), bytes); });
  }
  enqueue(stream, [=] { memmove(target, source, bytes); });
  if (is_pageable(target)) finish(resolved(stream));
  return kSuccess;
}
int cudaMemcpy(void* target, const void* source, size_t bytes, int direction) {
  LOCKED;
  if (disturbs_capture()) return kNotWhileCapturing;
  cudaMemcpyAsync(target, source, bytes, direction, nullptr);
  if (is_on_host(target) || device_of(source) == kNone) finish(resolved(nullptr));
  return kSuccess;
}

// Streams, none of which waits for the default one, and events

int cudaStreamCreate(Stream** stream) {
  LOCKED;
  streams.insert(*stream = new Stream{current_device()});
  return kSuccess;
}
int cudaStreamCreateWithFlags(Stream** stream, int) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream** stream, int, int) { return cudaStreamCreate(stream); }
int cudaStreamDestroy(Stream* stream) {
  LOCKED;
  current_device();
  finish(stream);
  streams.erase(stream);
  return kSuccess;
}
int cudaStreamSynchronize(Stream* stream) {
  LOCKED;
  if (resolved(stream)->captured) return kNotWhileCapturing;
  finish(resolved(stream));
  return kSuccess;
}
int cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  cudaStreamSynchronize(stream);  // Run at once, so that it is never called under our lock.
  function(argument);
  return kSuccess;
}
int cudaEventCreate(Stream*** event) {
  *event = new Stream*(nullptr);
  return kSuccess;
}
int cudaEventCreateWithFlags(Stream*** event, int) { return cudaEventCreate(event); }
int cudaEventRecord(Stream** event, Stream* stream) {
  LOCKED;
  *event = resolved(stream);
  return kSuccess;
}
int cudaEventRecordWithFlags(Stream** event, Stream* stream, int) { return cudaEventRecord(event, stream); }
int cudaEventSynchronize(Stream** event) { return cudaStreamSynchronize(*event); }
int cudaEventQuery(Stream** event) { return cudaEventSynchronize(event); }
int cudaStreamWaitEvent(Stream* stream, Stream** event, int) {
  return enqueue(stream, [recorded = *event] { finish(recorded); });
}

// Graphs

int cudaStreamBeginCapture(Stream* stream, int mode) {
  LOCKED;
  stream->captured = new Queue;
  if (mode == 0) capturing_thread = std::this_thread::get_id();  // The global mode.
  return kSuccess;
}
int cudaStreamEndCapture(Stream* stream, Queue** graph) {
  LOCKED;
  *graph = stream->captured;
  stream->captured = nullptr;
  capturing_thread = {};
  return kSuccess;
}
int cudaStreamIsCapturing(Stream* stream, int* answer) { return written(answer, size_t(stream) > 2 && stream->captured); }
int cudaGraphInstantiate(Queue** runnable, Queue* graph) {
  *runnable = graph;
  return kSuccess;
}
int cudaGraphLaunch(Queue* graph, Stream* stream) {
  LOCKED;
  numbers["graph launches"]++;
  for (auto& work : *graph) enqueue(stream, work);
  return kSuccess;
}

// cuBLAS

int cublasCreate_v2(Handle** handle) { return created(handle); }
int cublasSetStream_v2(Handle* handle, Stream* stream) {
  handle->stream = stream;
  return kSuccess;
}
int cublasSgemm_v2(Handle* handle, int a_is_transposed, int b_is_transposed, int rows, int columns, int depth,
                   const float* alpha, const float* a, int a_step, const float* b, int b_step, const float* beta,
                   float* c, int c_step) {
  use(handle);
  return enqueue(handle->stream, [=, alpha = *alpha, beta = *beta] {
    for (int column = 0; column < columns; column++)
      for (int row = 0; row < rows; row++) {
        float sum = 0, &result = c[row + column * c_step];
        for (int k = 0; k < depth; k++)
          sum += a[a_is_transposed ? k + row * a_step : row + k * a_step] *
                 b[b_is_transposed ? column + k * b_step : k + column * b_step];
        result = alpha * sum + (beta ? beta * result : 0);
      }
  });
}

// cuDNN, which the provider loads by name: enough for pooling, and to open a convolution

long cudnnGetVersion() { return 91200; }
const char* cudnnGetErrorString(int status) { return cudaGetErrorString(status); }
int cudnnCreate(Handle** handle) { return created(handle); }
int cudnnSetStream(Handle* handle, Stream* stream) { return cublasSetStream_v2(handle, stream); }
int cudnnPoolingForward(Handle* handle) {
  use(handle);
  return kSuccess;
}
int cudnnDestroy() { return kSuccess; }
int cudnnCreateTensorDescriptor() { return kSuccess; }
int cudnnSetTensorNdDescriptor() { return kSuccess; }
int cudnnDestroyTensorDescriptor() { return kSuccess; }
int cudnnCreateFilterDescriptor() { return kSuccess; }
int cudnnDestroyFilterDescriptor() { return kSuccess; }
int cudnnCreateConvolutionDescriptor() { return kSuccess; }
int cudnnDestroyConvolutionDescriptor() { return kSuccess; }
int cudnnCreatePoolingDescriptor() { return kSuccess; }
int cudnnSetPoolingNdDescriptor() { return kSuccess; }
int cudnnDestroyPoolingDescriptor() { return kSuccess; }
}
