// Stands in for the HIP runtime. It sees the GPU that GFX names, on which every launch aborts; or else it fails to
// start, with INIT_STATUS. FIRST_GFX puts another GPU before that one, with twice the memory. VERSION is
// the number that it reports.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define posix_memalign(address, alignment, bytes) !(*(address) = _aligned_malloc(bytes, alignment))
#define free _aligned_free
#else
#include <sys/resource.h>
#endif

#define MEMORY (8ull << 30)

#define SUCCEEDS(name)                                                                                                 \
  int name() { return 0; }

const char *hipGetErrorString(int status) { return "stand-in error"; }

#ifdef GFX
SUCCEEDS(hipInit)

int hipGetDevicePropertiesR0600(char *properties, int device) {
  strcpy(properties, "stand-in");
  *(uint64_t *)(properties + 288) = MEMORY;
  *(int *)(properties + 388) = 20;
  strcpy(properties + 1160, GFX);
#ifdef FIRST_GFX
  if (device == 0) {
    *(uint64_t *)(properties + 288) *= 2;
    strcpy(properties + 1160, FIRST_GFX);
  }
#endif
  return 0;
}
#else
int hipInit(unsigned flags) { return INIT_STATUS; }
#endif

#ifdef FIRST_GFX
int hipGetDeviceCount(int *count) { return *count = 2, 0; }
#else
int hipGetDeviceCount(int *count) { return *count = 1, 0; }
#endif

#ifndef VERSION
#define VERSION 70152802
#endif

int hipRuntimeGetVersion(int *version) { return *version = VERSION, 0; }
int hipGetDevice(int *device) { return *device = 0, 0; }
int hipMemGetInfo(size_t *available, size_t *total) { return *available = *total = MEMORY, 0; }
int hipDeviceGetPCIBusId(char *text, int length, int device) { return snprintf(text, length, "0000:0C:00.0"), 0; }
int hipMalloc(void **address, size_t bytes) { return posix_memalign(address, 256, bytes) ? 2 : 0; }
int hipFree(void *address) { return free(address), 0; }
int hipHostMalloc(void **address, size_t bytes, unsigned flags) { return hipMalloc(address, bytes); }
int hipHostFree(void *address) { return hipFree(address); }

// A function's handle is its name, which a launch leaves on standard error as the truth to compare with.
int hipModuleGetFunction(char **function, void *module, const char *name) { return *function = strdup(name), 0; }

int hipModuleLaunchKernel(const char *function) {
  fprintf(stderr, "aborting in %s\n", function);
#ifdef _WIN32
  fflush(stderr);
  __builtin_trap();
#else
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  abort();
#endif
}

SUCCEEDS(hipSetDevice)
SUCCEEDS(hipMemcpyHtoDAsync)
SUCCEEDS(hipMemcpyDtoHAsync)
SUCCEEDS(hipMemsetD8Async)
SUCCEEDS(hipModuleLoadData)
SUCCEEDS(hipModuleUnload)
SUCCEEDS(hipStreamCreateWithFlags)
SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipStreamSynchronize)
SUCCEEDS(hipEventCreateWithFlags)
SUCCEEDS(hipEventDestroy)
SUCCEEDS(hipEventRecord)
SUCCEEDS(hipEventSynchronize)
SUCCEEDS(hipStreamWaitEvent)
SUCCEEDS(hipEventElapsedTime)
