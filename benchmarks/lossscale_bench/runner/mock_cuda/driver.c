// Devices, memory, streams and kernels, in the driver API (cu...) and the runtime API (cuda...).
// Work is finished as soon as it is submitted, so streams and events need no state.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "mock_cuda.h"

#define NAME "NVIDIA H100 80GB HBM3"
#define MEMORY (81559UL << 20)
#define VERSION 12090

// ---- Devices. A context is its device's number plus one.

static __thread int current, pushed[32], depth;

// As in CUDA, CUDA_VISIBLE_DEVICES ends at its first entry that names no device.
static int count_devices(void) {
  int all = atoi(getenv("LOSSSCALE_STAND_IN_GPUS") ?: "1"), visible = 0;
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return all;
  for (char *end; visible < all; list = end + 1) {
    long index = strtol(list, &end, 10);
    if (end == list || index < 0 || index >= all) break;
    visible++;
    if (*end != ',') break;
  }
  return visible;
}

static int get_attribute(CUdevice_attribute which, int device) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: return value
  switch (which) {
    IS(COMPUTE_CAPABILITY_MAJOR, 9);
    IS(MULTIPROCESSOR_COUNT, 132);
    IS(WARP_SIZE, 32);
    IS(MAX_THREADS_PER_BLOCK, 1024);
    IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
    IS(MAX_BLOCK_DIM_X, 1024);
    IS(MAX_BLOCK_DIM_Y, 1024);
    IS(MAX_BLOCK_DIM_Z, 64);
    IS(MAX_GRID_DIM_X, 2147483647);
    IS(MAX_GRID_DIM_Y, 65535);
    IS(MAX_GRID_DIM_Z, 65535);
    IS(MAX_REGISTERS_PER_BLOCK, 65536);
    IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
    IS(MAX_SHARED_MEMORY_PER_BLOCK, 49152);
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448);
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472);
    IS(RESERVED_SHARED_MEMORY_PER_BLOCK, 1024);
    IS(L2_CACHE_SIZE, 50 << 20);
    IS(CLOCK_RATE, 1980000);
    IS(MEMORY_CLOCK_RATE, 2619000);
    IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
    IS(UNIFIED_ADDRESSING, 1);
    IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    IS(PCI_BUS_ID, device + 1);
    default: return 0;
  }
}

CUresult cuInit(unsigned flags) { return count_devices() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
OK(CUresult cuDriverGetVersion(int *out), *out = VERSION)
OK(CUresult cuDeviceGetCount(int *out), *out = count_devices())
OK(CUresult cuDeviceGet(CUdevice *out, int ordinal), *out = ordinal)
OK(CUresult cuDeviceGetName(char *out, int size, CUdevice d), snprintf(out, size, NAME))
OK(CUresult cuDeviceGetPCIBusId(char *out, int size, CUdevice d), snprintf(out, size, "0000:%02X:00.0", d + 1))
OK(CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice d), *out = get_attribute(which, d))
OK(CUresult cuDeviceTotalMem(size_t *out, CUdevice d), *out = MEMORY)
OK(CUresult cuDeviceCanAccessPeer(int *out, CUdevice a, CUdevice b), *out = a != b)
OK(CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *flags, int *active), *flags = *active = 0)
OK(CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice d), *out = (CUcontext)(d + 1L))
OK(CUresult cuCtxSetCurrent(CUcontext context), current = (long)context)
OK(CUresult cuCtxGetCurrent(CUcontext *out), *out = (CUcontext)(long)current)
OK(CUresult cuCtxPushCurrent(CUcontext context), pushed[depth++] = current; current = (long)context)
OK(CUresult cuCtxPopCurrent(CUcontext *out), if (out) cuCtxGetCurrent(out); current = depth ? pushed[--depth] : 0)
OK(CUresult cuCtxGetDevice(CUdevice *out), *out = current ? current - 1 : 0)
OK(CUresult cuGetErrorName(CUresult error, const char **out), *out = "MOCK_CUDA_ERROR")
OK(CUresult cuGetErrorString(CUresult error, const char **out), *out = "rejected by the mock CUDA driver")

OK(cudaError_t cudaDriverGetVersion(int *out), *out = VERSION)
OK(cudaError_t cudaRuntimeGetVersion(int *out), *out = VERSION)
OK(cudaError_t cudaGetDeviceCount(int *out), *out = count_devices())
OK(cudaError_t cudaGetDevice(int *out), cuCtxGetDevice(out))
OK(cudaError_t cudaSetDevice(int d), current = d + 1)
OK(cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr which, int d), *out = get_attribute((int)which, d))

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int d) {
#define GET(name) get_attribute(CU_DEVICE_ATTRIBUTE_##name, d)
  *out = (struct cudaDeviceProp){
      .name = NAME,
      .totalGlobalMem = MEMORY,
      .major = GET(COMPUTE_CAPABILITY_MAJOR),
      .multiProcessorCount = GET(MULTIPROCESSOR_COUNT),
      .warpSize = GET(WARP_SIZE),
      .maxThreadsPerBlock = GET(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = GET(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {GET(MAX_BLOCK_DIM_X), GET(MAX_BLOCK_DIM_Y), GET(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {GET(MAX_GRID_DIM_X), GET(MAX_GRID_DIM_Y), GET(MAX_GRID_DIM_Z)},
      .regsPerBlock = GET(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = GET(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = GET(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = GET(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = GET(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = GET(L2_CACHE_SIZE),
      .clockRate = GET(CLOCK_RATE),
      .memoryClockRate = GET(MEMORY_CLOCK_RATE),
      .memoryBusWidth = GET(GLOBAL_MEMORY_BUS_WIDTH),
  };
  return 0;
}

// ---- Memory. Each device has a range of addresses, which costs nothing until it is written and is never reused.

#define RANGE (1UL << 41)
#define GRAIN (2UL << 20)

static char *arena;
static size_t used[MAX_DEVICES];

static void reserve_arena(void) {
  size_t size = RANGE * MAX_DEVICES + GRAIN;
  char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) perror("mock CUDA: mmap"), abort();
  madvise(start, size, MADV_NOHUGEPAGE);
  madvise(start, size, MADV_DONTDUMP);
  arena = start + -(size_t)start % GRAIN;
}

static CUdeviceptr allocate_memory(size_t bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, reserve_arena);
  int d = current ? current - 1 : 0;
  return (CUdeviceptr)arena + d * RANGE + __sync_fetch_and_add(&used[d], (bytes / GRAIN + 1) * GRAIN);
}

// The device that holds an address, or -1 for the host.
static int find_device(const void *address) {
  size_t index = ((size_t)address - (size_t)arena) / RANGE;
  return arena && index < MAX_DEVICES ? (int)index : -1;
}

Work classify_copy(const void *to, const void *from, size_t bytes) {
  int a = find_device(from), b = find_device(to);
  return (Work){a < 0 ? H2D : b < 0 ? D2H : a == b ? D2D : PEER, NULL, bytes};
}

static void copy_memory(void *to, const void *from, size_t bytes) {
  Work work = classify_copy(to, from, bytes);
  if (bytes <= MAX_MOVED_BYTES) memmove(to, from, bytes);
  else if (work.kind == D2H) memset(to, 0, bytes);
  if (work.kind == D2H) write_synthetic_value(to, bytes, find_device(from));
  submit_work(work);
}

static void fill_memory(CUdeviceptr to, unsigned value, size_t width, size_t n) {
  if (n * width <= MAX_MOVED_BYTES)
    for (size_t i = 0; i < n; i++) memcpy((char *)to + i * width, &value, width);
  submit_work((Work){MEMSET, NULL, n * width});
}

static void count_sync(void) { count_work((Work){SYNC}); }

typedef CUdeviceptr Ptr;
OK(CUresult cuMemGetInfo(size_t *free, size_t *total), *free = *total = MEMORY)
OK(CUresult cuMemAlloc(Ptr *out, size_t n), *out = allocate_memory(n))
OK(CUresult cuMemAddressReserve(Ptr *out, size_t n, size_t align, Ptr hint, unsigned long long f), *out = allocate_memory(n))
OK(CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t n, const CUmemAllocationProp *p, unsigned long long f),
   *out = 1)
OK(CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f),
   *out = GRAIN)
OK(CUresult cuMemHostAlloc(void **out, size_t n, unsigned flags), *out = aligned_alloc(4096, (n / 4096 + 1) * 4096))
OK(CUresult cuMemFreeHost(void *host), free(host))

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, Ptr address) {
  int d = find_device((void *)address);
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(long *)out = d + 1;
  else if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)out = d;
  else if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int *)out = d < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  else return CUDA_ERROR_NOT_SUPPORTED;
  return 0;
}

OK(CUresult cuMemcpyHtoD(Ptr to, const void *from, size_t n), copy_memory((void *)to, from, n); count_sync())
OK(CUresult cuMemcpyDtoH(void *to, Ptr from, size_t n), copy_memory(to, (void *)from, n); count_sync())
OK(CUresult cuMemcpyHtoDAsync(Ptr to, const void *from, size_t n, CUstream s), copy_memory((void *)to, from, n))
OK(CUresult cuMemcpyDtoHAsync(void *to, Ptr from, size_t n, CUstream s), copy_memory(to, (void *)from, n))
OK(CUresult cuMemcpyDtoDAsync(Ptr to, Ptr from, size_t n, CUstream s), copy_memory((void *)to, (void *)from, n))
OK(CUresult cuMemcpyAsync(Ptr to, Ptr from, size_t n, CUstream s), copy_memory((void *)to, (void *)from, n))
OK(CUresult cuMemcpyPeerAsync(Ptr to, CUcontext a, Ptr from, CUcontext b, size_t n, CUstream s),
   copy_memory((void *)to, (void *)from, n))
OK(cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind k, cudaStream_t s),
   copy_memory(to, from, n))
OK(CUresult cuMemsetD8(Ptr to, unsigned char value, size_t n), fill_memory(to, value, 1, n))
OK(CUresult cuMemsetD32(Ptr to, unsigned value, size_t n), fill_memory(to, value, 4, n))
OK(CUresult cuMemsetD8Async(Ptr to, unsigned char value, size_t n, CUstream s), fill_memory(to, value, 1, n))
OK(CUresult cuMemsetD32Async(Ptr to, unsigned value, size_t n, CUstream s), fill_memory(to, value, 4, n))
OK(cudaError_t cudaMemsetAsync(void *to, int value, size_t n, cudaStream_t s), fill_memory((Ptr)to, value, 1, n))

// ---- Streams and events. Their handles need only differ.

OK(CUresult cuStreamCreate(CUstream *out, unsigned flags), *out = malloc(1))
OK(CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority), *out = malloc(1))
OK(CUresult cuCtxGetStreamPriorityRange(int *least, int *most), if (least) *least = 0; if (most) *most = -5)
OK(CUresult cuEventCreate(CUevent *out, unsigned flags), *out = malloc(1))
OK(CUresult cuEventDestroy(CUevent event), free(event))
OK(CUresult cuEventElapsedTime(float *milliseconds, CUevent a, CUevent b), *milliseconds = 1)
OK(CUresult cuLaunchHostFunc(CUstream s, CUhostFn function, void *data), function(data))
OK(CUresult cuCtxSynchronize(void), count_sync())
OK(CUresult cuStreamSynchronize(CUstream s), count_sync())
OK(CUresult cuEventSynchronize(CUevent e), count_sync())
OK(cudaError_t cudaDeviceSynchronize(void), count_sync())
OK(cudaError_t cudaStreamSynchronize(cudaStream_t s), count_sync())
OK(cudaError_t cudaEventSynchronize(cudaEvent_t e), count_sync())

// ---- Kernels. A CUfunction is the kernel's name.

#define MAX_CONSTANT_BYTES (64UL << 20)  // Modules are not parsed, so each of their globals gets this many bytes.

OK(CUresult cuModuleLoadData(CUmodule *out, const void *image), *out = malloc(1))
OK(CUresult cuModuleLoadFatBinary(CUmodule *out, const void *image), *out = malloc(1))
OK(CUresult cuModuleLoadDataEx(CUmodule *out, const void *image, unsigned n, CUjit_option *o, void **v),
   *out = malloc(1))
OK(CUresult cuModuleGetFunction(CUfunction *out, CUmodule m, const char *name), *out = (CUfunction)strdup(name))
OK(CUresult cuModuleGetGlobal(Ptr *out, size_t *n, CUmodule m, const char *name),
   if (out) *out = allocate_memory(MAX_CONSTANT_BYTES); if (n) *n = MAX_CONSTANT_BYTES)
OK(CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction f),
   *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
OK(CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, CUfunction f, int block, size_t shared), *out = 2)
OK(CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, CUfunction f, int b, size_t s, unsigned flags),
   *out = 2)
OK(CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                           unsigned shared, CUstream s, void **arguments, void **extra),
   submit_work((Work){KERNEL, (char *)f}))
OK(CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra),
   submit_work((Work){KERNEL, (char *)f}))

// The runtime knows a kernel by the address of its host function, which nvcc's code registers on loading.
typedef struct {
  const void *address;
  const char *name;
} Registered;

static void *registered;
static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;

static int compare_addresses(const void *a, const void *b) {
  const void *x = ((Registered *)a)->address, *y = ((Registered *)b)->address;
  return (x > y) - (x < y);
}

void **__cudaRegisterFatBinary(void *binary) { return calloc(1, sizeof(void *)); }

void __cudaRegisterFunction(void **binary, const void *address, char *device_function, const char *name) {
  Registered *entry = malloc(sizeof *entry);
  *entry = (Registered){address, name};
  pthread_mutex_lock(&registry);
  tsearch(entry, &registered, compare_addresses);
  pthread_mutex_unlock(&registry);
}

static const char *get_kernel_name(const void *address) {
  pthread_mutex_lock(&registry);
  Registered **entry = tfind(&(Registered){address}, &registered, compare_addresses);
  const char *name = entry ? (*entry)->name : "unregistered";
  pthread_mutex_unlock(&registry);
  return name;
}

OK(cudaError_t cudaGetFuncBySymbol(cudaFunction_t *out, const void *f), *out = (cudaFunction_t)get_kernel_name(f))
OK(cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *f),
   *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90})
OK(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out, const void *f, int block, size_t s), *out = 2)
OK(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *f, int b, size_t s, unsigned g),
   *out = 2)
OK(cudaError_t cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t s),
   submit_work((Work){KERNEL, get_kernel_name(f)}))
OK(cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **arguments),
   submit_work((Work){KERNEL, get_kernel_name(f)}))
