// An H100's runtime and driver, to preload under a CUDA build of torch. Device memory is host memory, a stream is a
// queue that runs only when something waits for it, and a graph is a set of such queues that can run again.
// Whatever is not defined here does nothing and succeeds.
#include "device.h"

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#define GIVES(name, type, value) int name(type* out) { *out = (type)(value); return 0; }
#define CREATES(name, type) GIVES(name, void*, new type())

static long number(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

void fault(const std::string& message) {
    fprintf(stderr, "emulator: rank %ld: %s\n", number("RANK", 0), message.c_str());
    _exit(70);
}

DryRun& dry_run() {
    static thread_local DryRun state;
    return state;
}

// ---------------------------------------------------------------------------------------------------------------------
// Streams, events and graphs

struct Graph;
struct Queue {
    std::deque<Task> tasks;
    std::atomic<size_t> done = 0;
    Graph* graph = nullptr;  // that it is a part of, if any
    size_t awaited = 0;      // how many of its tasks another queue of that graph waits for
};
struct Mark {  // a point in a queue: what an event holds
    Queue* queue = nullptr;
    size_t count = 0;
};
struct Graph {
    std::map<void*, Queue> queues;  // by stream
    void* origin;
    int mode;
    std::thread::id thread;
};

static std::recursive_mutex& books = *new std::recursive_mutex;    // held briefly, for all of the state here
static std::recursive_mutex& running = *new std::recursive_mutex;  // held while tasks run
static auto& streams = *new std::map<void*, Queue>;
static Graph* capture;
static thread_local int thread_mode = cudaStreamCaptureModeGlobal;
#define LOCKED std::lock_guard lock(books)

static void* canonical(void* stream) { return (uintptr_t)stream < 3 ? nullptr : stream; }

static bool capturing(void* stream) {
    LOCKED;
    return capture && capture->queues.count(canonical(stream));
}

static Mark end_of(void* stream) {
    LOCKED;
    Queue& queue = (capturing(stream) ? capture->queues : streams)[canonical(stream)];
    return {&queue, queue.tasks.size()};
}

void enqueue(void* stream, Task task) {
    LOCKED;
    end_of(stream).queue->tasks.push_back(std::move(task));
}

static void reach(Mark mark) {
    std::lock_guard turn(running);
    for (Queue* queue = mark.queue; queue && queue->done < mark.count; queue->done++) {
        Task* task;
        {
            LOCKED;
            task = &queue->tasks[queue->done];
        }
        (*task)();
        if (!queue->graph) *task = nullptr;
    }
}

static int refuse(const char* what) {
    fprintf(stderr, "emulator: illegal in a CUDA graph capture: %s\n", what);
    return cudaErrorStreamCaptureUnsupported;
}

static bool forbidden() {  // to this thread, by the capture's mode
    LOCKED;
    if (!capture || thread_mode == cudaStreamCaptureModeRelaxed) return false;
    if (capture->thread == std::this_thread::get_id()) return capture->mode != cudaStreamCaptureModeRelaxed;
    return capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

static bool captured(Mark* event) { return event->queue && event->queue->graph; }

extern "C" {
CREATES(cudaStreamCreate, long) CREATES(cudaStreamCreateWithFlags, long) CREATES(cudaStreamCreateWithPriority, long)
CREATES(cudaEventCreate, Mark) CREATES(cudaEventCreateWithFlags, Mark) GIVES(cudaEventElapsedTime, float, 1)

int cudaEventRecord(Mark* event, void* stream) { return *event = end_of(stream), 0; }
int cudaEventRecordWithFlags(Mark* event, void* stream, unsigned external) {
    if (external && capturing(stream)) fault("not emulated: an external event in a graph");
    return cudaEventRecord(event, stream);
}
int cudaLaunchHostFunc(void* stream, void (*run)(void*), void* data) { return enqueue(stream, [=] { run(data); }), 0; }

int cudaStreamWaitEvent(void* stream, Mark* event) {
    LOCKED;
    if (captured(event)) {
        if (event->queue->graph != capture) return refuse("waiting for an event of a capture that has ended");
        if (!canonical(stream)) return refuse("the default stream waits for captured work");
        capture->queues[stream].graph = capture;
        if (end_of(stream).queue != event->queue) event->queue->awaited = std::max(event->queue->awaited, event->count);
    } else if (capturing(stream) && event->queue) {
        return refuse("waiting for work from outside the capture");
    }
    enqueue(stream, [mark = *event] { reach(mark); });
    return 0;
}

int cudaEventQuery(Mark* event) {
    if (captured(event) || forbidden()) return refuse("querying an event");
    return !event->queue || event->queue->done >= event->count ? 0 : cudaErrorNotReady;
}
int cudaEventSynchronize(Mark* event) {
    return captured(event) || forbidden() ? refuse("waiting for an event") : (reach(*event), 0);
}
int cudaStreamSynchronize(void* stream) {
    return capturing(stream) || forbidden() ? refuse("waiting for a stream") : (reach(end_of(stream)), 0);
}
int cudaStreamQuery(void* stream) { return cudaStreamSynchronize(stream); }
int cudaDeviceSynchronize() {
    std::deque<Mark> ends;  // the default stream first, so that the others run as late as they may
    {
        LOCKED;
        if (capture) return refuse("waiting for the device");
        for (auto& [stream, _] : streams) ends.push_back(end_of(stream));
    }
    for (Mark end : ends) reach(end);
    return 0;
}

int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, thread_mode), 0; }
int cudaStreamBeginCapture(void* stream, int mode) {
    LOCKED;
    capture = new Graph{{}, stream, mode, std::this_thread::get_id()};
    capture->queues[stream].graph = capture;
    return 0;
}
int cudaStreamEndCapture(void*, Graph** graph) {
    LOCKED;
    *graph = std::exchange(capture, nullptr);
    for (auto& [stream, queue] : (*graph)->queues)
        if (stream != (*graph)->origin && queue.awaited < queue.tasks.size()) return refuse("an unjoined stream");
    return 0;
}
int cudaStreamIsCapturing(void* stream, int* status) { return *status = capturing(stream), 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status, Graph** id, Graph** graph, void*, void*, size_t* dependencies) {
    if (id) *id = capture;
    if (graph) *graph = capture;
    if (dependencies) *dependencies = 0;
    return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(Graph* g, void*, size_t* count) { return *count = g->queues[g->origin].tasks.size(), 0; }
int cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { return *runnable = graph, 0; }
int cudaGraphLaunch(Graph* graph, void* stream) {
    if (capturing(stream)) return refuse("replaying a graph");
    enqueue(stream, [graph] {
        for (auto& [_, queue] : graph->queues) queue.done = 0;
        Queue& origin = graph->queues[graph->origin];
        reach({&origin, origin.tasks.size()});
    });
    return 0;
}
}

// ---------------------------------------------------------------------------------------------------------------------
// Memory. Addresses are never used twice, and those that have been given back cannot be read.

struct Arena {
    static constexpr size_t SPAN = 1ull << 42;
    char* base = (char*)mmap(nullptr, SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    std::atomic<size_t> top = 0;
    char* reserve(size_t bytes, size_t grain) { return base + top.fetch_add((bytes + grain - 1) / grain * grain); }
    bool has(const void* p) const { return p >= base && p < base + SPAN; }
};
static Arena device, pinned;
static auto& allocations = *new std::map<void*, size_t>;
static const size_t capacity = number("EMULATOR_MIB", 2048) << 20;
static std::atomic<size_t> used;
static thread_local int current_device;

static void back(void* p, size_t bytes) {
    if (mprotect(p, bytes, PROT_READ | PROT_WRITE)) fault("the host is out of memory");
}

static void unback(void* p, size_t bytes) {
    mmap(p, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

static int launch(const char* name) {
    if (!dry_run().op) fault(std::string("no operator accounts for a launch by ") + name);
    return dry_run().launches++, 0;
}

extern "C" {
int cuMemCreate(size_t* handle, size_t bytes) {
    if (current_device != number("LOCAL_RANK", 0)) fault("memory is allocated on another rank's GPU");
    if (used + bytes > capacity) return cudaErrorMemoryAllocation;
    return used += *handle = bytes, 0;
}
int cuMemRelease(size_t handle) { return used -= handle, 0; }
int cuMemAddressReserve(char** p, size_t bytes) { return *p = device.reserve(bytes, 2 << 20), 0; }
int cuMemMap(void* p, size_t bytes) { return back(p, bytes), 0; }
int cuMemUnmap(void* p, size_t bytes) { return unback(p, bytes), 0; }
int cudaMemGetInfo(size_t* unused, size_t* total) { return *unused = capacity - used, *total = capacity, 0; }

int cudaMalloc(char** p, size_t bytes) {
    if (forbidden()) return refuse("cudaMalloc");
    if (int error = cuMemCreate(&bytes, bytes)) return error;
    LOCKED;
    cuMemAddressReserve(p, bytes);
    return cuMemMap(*p, allocations[*p] = bytes);
}
int cudaFree(void* p) {
    if (!p) return 0;
    if (int error = cudaDeviceSynchronize()) return error;
    LOCKED;
    return cuMemUnmap(p, allocations[p]), cuMemRelease(allocations[p]);
}
int cudaHostAlloc(char** p, size_t bytes) {
    if (forbidden()) return refuse("pinning host memory");
    back(*p = pinned.reserve(bytes, 4096), bytes);
    return memset(*p, 0xff, bytes), 0;
}
int cudaPointerGetAttributes(cudaPointerAttributes* a, void* p) {
    a->type = device.has(p) ? cudaMemoryTypeDevice : pinned.has(p) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    return a->device = number("LOCAL_RANK", 0), a->devicePointer = a->hostPointer = p, 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void* stream) {
    auto pageable = [](const void* p) { return !device.has(p) && !pinned.has(p); };
    if ((pageable(to) || pageable(from)) && capturing(stream)) return refuse("a copy to or from pageable memory");
    if (dry_run().op && !device.has(to))
        fault(std::string(dry_run().op) + " reads values back; add it to SYNCING in operators.cpp");
    if (dry_run().op) return launch("memcpy");
    if (pageable(from)) {  // CUDA stages it at once
        enqueue(stream, [to, staged = std::string((char*)from, bytes)] { memcpy(to, staged.data(), staged.size()); });
        return 0;
    }
    enqueue(stream, [=] { memmove(to, from, bytes); });
    return pageable(to) ? cudaStreamSynchronize(stream) : 0;
}
int cudaMemsetAsync(void* p, int value, size_t bytes, void* stream) {
    return dry_run().op ? launch("memset") : (enqueue(stream, [=] { memset(p, value, bytes); }), 0);
}
int cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, nullptr) ?: cudaStreamSynchronize(nullptr);
}
int cudaMemset(void* p, int value, size_t bytes) { return cudaMemsetAsync(p, value, bytes, nullptr); }

// ---------------------------------------------------------------------------------------------------------------------
// Kernels: none of these computes anything

struct Triple { unsigned x, y, z; };
static int launch_with(Triple grid) {
    bool valid = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536;
    return valid ? launch("cudaLaunchKernel") : cudaErrorInvalidConfiguration;
}
static thread_local Triple pushed;

void* __cudaRegisterFatBinary() { return new long(); }
int __cudaGetKernel(void** kernel, void* function) { return *kernel = function, 0; }
int __cudaPushCallConfiguration(Triple grid) { return pushed = grid, 0; }
int __cudaPopCallConfiguration(Triple* grid) { return *grid = pushed, 0; }
int __cudaLaunchKernel(void*, Triple grid) { return launch_with(grid); }
int cudaLaunchKernel(void*, Triple grid) { return launch_with(grid); }
#define LAUNCHES(name) int name() { return launch(#name); }
LAUNCHES(cudaLaunchKernelExC) LAUNCHES(cudaLaunchCooperativeKernel) LAUNCHES(cuLaunchKernel) LAUNCHES(cuLaunchKernelEx)
LAUNCHES(cudaMemcpy2DAsync) LAUNCHES(cublasLtMatmul) LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasSgemmEx) LAUNCHES(cublasSgemmStridedBatched) LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemmStridedBatched) LAUNCHES(cublasSgemv_v2) LAUNCHES(cublasDgemv_v2) LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2) LAUNCHES(cublasDotEx)
CREATES(cublasCreate_v2, long) CREATES(cublasLtCreate, long) GIVES(cublasLtMatmulDescCreate, long, 8)
GIVES(cublasLtMatmulPreferenceCreate, long, 8) GIVES(cublasLtMatrixLayoutCreate, long, 8)
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    return *found = 1, 0;
}
int cudaFuncGetAttributes(cudaFuncAttributes* a) {
    a->sharedSizeBytes = a->constSizeBytes = a->localSizeBytes = 0;
    a->maxThreadsPerBlock = 1024, a->numRegs = 32, a->maxDynamicSharedSizeBytes = 232448;
    return a->ptxVersion = a->binaryVersion = 90, 0;
}

// ---------------------------------------------------------------------------------------------------------------------
// What the device says of itself

int cudaGetDeviceProperties(cudaDeviceProp* p) {
    *p = {};
    strcpy(p->name, "Emulated H100");
    p->major = 9, p->multiProcessorCount = 132, p->warpSize = 32, p->unifiedAddressing = 1;
    p->totalGlobalMem = capacity, p->l2CacheSize = 50 << 20, p->memoryBusWidth = 5120;
    p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448, p->sharedMemPerMultiprocessor = 233472;
    p->regsPerBlock = p->regsPerMultiprocessor = 65536;
    p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
    p->maxGridSize[0] = 2147483647, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
    p->maxThreadsPerMultiProcessor = 2048, p->maxBlocksPerMultiProcessor = 32;
    return 0;
}
int cudaDeviceGetAttribute(int* value, int attribute) {
    static const std::map<int, int> known = {  // the same figures, by cudaDeviceAttr
        {1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {5, 2147483647}, {6, 65535}, {7, 65535}, {8, 49152}, {10, 32},
        {12, 65536}, {13, 1980000}, {16, 132}, {36, 2619000}, {37, 5120}, {38, 50 << 20}, {39, 2048}, {41, 1}, {75, 9},
        {81, 233472}, {82, 65536}, {97, 232448}, {106, 32}};
    return *value = known.count(attribute) ? known.at(attribute) : 0, 0;
}
int cuDeviceGetAttribute(int* value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cudaSetDevice(int index) { return current_device = index, 0; }
int cuDeviceGet(int* out, int index) { return *out = index, 0; }
int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
    return *flags = 0, *active = index == number("LOCAL_RANK", 0), 0;
}
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, 0; }
GIVES(cudaGetDeviceCount, int, number("EMULATOR_GPUS", 1)) GIVES(cuDeviceGetCount, int, number("EMULATOR_GPUS", 1))
GIVES(cudaGetDevice, int, current_device) GIVES(cuCtxGetDevice, int, current_device)
GIVES(cudaDriverGetVersion, int, 13000) GIVES(cudaRuntimeGetVersion, int, 13000) GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuCtxGetCurrent, long, 8) GIVES(cuDevicePrimaryCtxRetain, long, 8)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
const char* cudaGetErrorName() { return "emulator"; }
const char* cudaGetErrorString(int error) {
    return error == cudaErrorStreamCaptureUnsupported ? "illegal in a CUDA graph capture" : "refused by the emulator";
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*function;
    return 0;
}
// Libraries that carry a runtime of their own find no device, and give up.
int cuGetExportTable() { return cudaErrorNoDevice; }
int cuGetProcAddress() { return cudaErrorNoDevice; }
int cuGetProcAddress_v2() { return cudaErrorNoDevice; }
}
