// A libcuda.so.1 that does nothing, so that a call's time is convgen's, the bindings' and PyTorch's alone.
// IDLE_CAPABILITY names the GPU that it claims to be.
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

long idle_bytes, idle_graphs, idle_modules;  // that are held now

static int nothing(void) { return 0; }
static int zero(int *answer) { return *answer = 0; }
static int one(int *answer) { *answer = 1; return 0; }
static int version(int *answer) { *answer = 13000; return 0; }
static int name(char *answer) { strcpy(answer, "Idle"); return 0; }
static int memory(size_t *answer) { *answer = 1L << 36; return 0; }
static int is_capturing(void *stream, int *answer) { return *answer = 0; }
static int stream_id(void *stream, long *answer) { *answer = 1; return 0; }
static int add_graph(void) { ++idle_graphs; return 0; }
static int drop_graph(void) { --idle_graphs; return 0; }
static int add_module(void) { ++idle_modules; return 0; }

static int attribute(int *answer, int which)
{
    int capability = atoi(getenv("IDLE_CAPABILITY"));
    *answer = which == 75 ? capability / 10 : which == 76 ? capability % 10 : which == 16 ? 132 : 227 * 1024;
    return 0;
}

// Nothing touches this memory, so it takes none of the host's.
static int allocate(void **address, size_t size)
{
    idle_bytes += malloc_usable_size(*address = malloc(size));
    return 0;
}

static int release(void *address)
{
    idle_bytes -= malloc_usable_size(address);
    free(address);
    return 0;
}

int cuGetProcAddress_v2(const char *symbol, void **function, int cuda, unsigned long long flags, int *status)
{
    static const struct { const char *symbol; void *function; } answers[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuDriverGetVersion", version}, {"cuDeviceGetCount", one},
        {"cuDeviceGet", zero}, {"cuDeviceGetName", name}, {"cuDeviceTotalMem", memory},
        {"cuDeviceGetAttribute", attribute}, {"cuMemAlloc", allocate}, {"cuMemFree", release},
        {"cuStreamIsCapturing", is_capturing}, {"cuStreamGetId", stream_id}, {"cuModuleLoadData", add_module},
        {"cuGraphCreate", add_graph}, {"cuGraphDestroy", drop_graph},
    };
    *function = nothing;
    for (size_t n = 0; n < sizeof answers / sizeof *answers; ++n)
        if (!strcmp(symbol, answers[n].symbol)) *function = answers[n].function;
    if (status) *status = 0;
    return 0;
}
